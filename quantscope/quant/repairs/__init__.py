"""Changes that make a model quantize better at no cost in precision. docs/repairs.md describes each."""

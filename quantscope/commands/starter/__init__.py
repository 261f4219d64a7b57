"""What `init` makes of a model without any data: its task, and the preprocessing of its images."""

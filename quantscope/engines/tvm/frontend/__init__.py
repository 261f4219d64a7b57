"""From a program to a high-level Relax module, in which stock operators spell out the target's exact arithmetic."""

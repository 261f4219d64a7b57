"""Each command as a function, one a module."""

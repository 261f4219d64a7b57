"""Saving and rendering a result."""

"""Rewrites that keep a graph's function and the user's names, one a module."""

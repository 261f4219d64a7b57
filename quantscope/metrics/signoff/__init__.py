"""Judging runs by the rules of a config, from saved figures and per-sample records alone."""

"""Live devices: a runner in a process of its own, and its results as a run."""

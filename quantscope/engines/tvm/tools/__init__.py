"""Tools for looking into a build: a scheme's own passes, the IR by layer, and a reference for each layer."""

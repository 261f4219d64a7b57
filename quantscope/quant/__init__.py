"""From a scheme to a plan: calibration, encodings, and the QDQ graph."""

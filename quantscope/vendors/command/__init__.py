"""Any board that a command reaches."""

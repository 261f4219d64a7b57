"""Engines execute a plan and hand over what the hardware would hold."""

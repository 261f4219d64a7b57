"""Readers and writers of trace and encoding files, one module a vendor."""

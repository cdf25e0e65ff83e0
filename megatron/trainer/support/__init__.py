"""Errors, messages and units, for all other packages."""

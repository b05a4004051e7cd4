"""Calls the converters for the nodes of an FX graph."""

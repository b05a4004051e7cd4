"""Adapters for other libraries, whose packages are optional extras."""

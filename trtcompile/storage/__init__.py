"""Saved models and caches."""

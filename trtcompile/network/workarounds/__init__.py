"""Workarounds that any layer may need, whichever converter adds it."""

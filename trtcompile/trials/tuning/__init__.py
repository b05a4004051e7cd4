"""`tune=True`: builds a model in several ways, times each, and keeps the fastest."""

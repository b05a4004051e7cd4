"""Optimization profiles: declaring them, deriving ranges from them, and selecting one."""

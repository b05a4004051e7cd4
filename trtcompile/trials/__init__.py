"""Runs what was compiled on made-up inputs, and compares it with PyTorch."""

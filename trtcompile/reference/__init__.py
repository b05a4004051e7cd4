"""Evaluates a TensorRT network on the CPU."""

"""Splits a graph into TensorRT and PyTorch parts."""

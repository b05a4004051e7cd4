"""Compile PyTorch models to TensorRT engines with several optimization profiles."""

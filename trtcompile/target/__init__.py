"""What a compilation is for: the TensorRT library, the GPUs, and their quirks."""

"""A typed builder over TensorRT networks."""

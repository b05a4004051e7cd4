"""A fuzzer for TensorRT's fusions and kernels: random models of realistic blocks."""

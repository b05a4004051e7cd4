"""Lowers every source of quantized weights to `low_bit_linear` and `low_bit_embedding`."""

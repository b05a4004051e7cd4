"""What was compiled, as data that holds no GPU state."""

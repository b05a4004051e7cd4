"""The three ways to run one engine: from Python, from C++, and by evaluating its network."""

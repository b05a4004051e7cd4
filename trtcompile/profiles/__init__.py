"""Shape regimes: declaring them, propagating them and choosing among them."""

"""Training-free flicker removal for restored video."""

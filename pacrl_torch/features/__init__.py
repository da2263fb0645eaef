"""Maps from observations to features. Sparse ones stay sparse."""

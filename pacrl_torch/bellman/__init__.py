"""Multi-step targets, additive moments, LSTD and variance estimates."""

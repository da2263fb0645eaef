"""Regressors that fit many targets at once, for BERMIN and for variance estimates."""

"""Gaussian priors and posteriors over linear value weights."""

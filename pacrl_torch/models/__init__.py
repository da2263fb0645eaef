"""Priors, posteriors, value functions and policies."""

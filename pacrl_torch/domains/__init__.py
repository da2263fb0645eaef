"""Simulators with batched dynamics, a policy to evaluate and true values."""

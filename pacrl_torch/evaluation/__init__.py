"""Descent, and the whole job of fitting and certifying a value function."""

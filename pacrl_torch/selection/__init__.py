"""Choosing among Q-functions and policies: BERMIN, its rivals and candidate learners."""

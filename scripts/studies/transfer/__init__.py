"""How accurate `evaluate` is with priors from neighbouring tasks."""

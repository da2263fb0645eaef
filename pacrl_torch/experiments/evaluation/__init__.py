"""The main job: fit and certify a value function, and report on it."""

"""The three losses, and their descent."""

"""The three losses, concentration inequalities and certificates."""

"""Pure inequalities: betting, kl, concentration and mixing."""

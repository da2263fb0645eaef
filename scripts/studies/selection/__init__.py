"""The studies behind docs/results/selection.md."""

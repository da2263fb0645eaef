"""Reading logs, gathering them from environments, and saving results."""

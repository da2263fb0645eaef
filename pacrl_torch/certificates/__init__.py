"""What the user declares, the checks of it against the data, and the certifier."""

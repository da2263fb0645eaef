"""``task=select``: rank Q-functions that are trained on the spot or read from a file."""

"""Time, accuracy and memory of every feature, beside the peers."""

"""Logged transitions, their episodes, and the readers of files."""

"""The audit of certificates against exact values, and the study of how tight they are."""

"""The value of another policy than the logger's: estimates, and the scores that certify it."""

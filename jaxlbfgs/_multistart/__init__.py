"""`multistart`."""

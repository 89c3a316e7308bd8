"""`check_gradient` and `diagnose`."""

"""The layouts of `vmap`, and `multistart`."""

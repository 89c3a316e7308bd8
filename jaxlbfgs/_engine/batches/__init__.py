"""How a batch of solves is laid out under `vmap`."""

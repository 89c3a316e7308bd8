"""Traced programs, the cache of compiled ones, and what JAX can differentiate."""

"""Pytrees as vectors, their algebra on one device or many, and traced programs."""

"""Pytrees as vectors, and their algebra on one device or many."""

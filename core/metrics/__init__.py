"""Evaluation protocols, in NumPy."""

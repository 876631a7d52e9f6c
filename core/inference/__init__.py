"""Saved models, and what users do with them."""

"""Prepared data sets: their streams, cached features and batches."""

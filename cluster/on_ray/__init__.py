"""Training, decoding and indexing on a Ray cluster."""

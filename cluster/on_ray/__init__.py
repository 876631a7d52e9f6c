"""Training, decoding, indexing and seeds on a Ray cluster."""

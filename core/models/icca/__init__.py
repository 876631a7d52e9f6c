"""ICCA: image-text retrieval with labels, by a GCN teacher and a student."""

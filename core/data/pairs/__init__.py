"""Image-text pairs: prepared from files or tars, and read as two tables of features."""

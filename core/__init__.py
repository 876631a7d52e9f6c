"""Data, models, metrics and inference. Imports neither Ray nor DeepSpeed."""

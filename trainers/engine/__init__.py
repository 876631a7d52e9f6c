"""The one training loop. The only package that imports DeepSpeed."""

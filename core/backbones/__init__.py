"""Pretrained encoders of frames and sentences."""

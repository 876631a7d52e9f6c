"""Dual Encoding: find the video that a sentence describes."""

"""Errors, messages, settings, storage, workers and hardware."""

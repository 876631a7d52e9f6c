"""Devices, threads and workers."""

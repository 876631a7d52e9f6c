"""Decoding and cutting videos and pictures, and listing a folder of them."""

"""Models defined outside the package."""

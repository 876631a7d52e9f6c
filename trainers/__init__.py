"""One task a model, each also a script."""

TASKS = ("vmrnet", "icca", "dual_encoding")
"""The built-in models. Each has a module of its name here."""

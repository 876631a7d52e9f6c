"""One task a model, each also a script."""

TASKS = {"vmrnet": "MomentTask"}
"""Each model's module in this package, and the task in it."""

"""One task a model, each also a script."""

TASKS = {"vmrnet": "MomentTask", "icca": "PairTask"}
"""Each model's module in this package, and the task in it."""

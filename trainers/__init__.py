"""One task a model, each also a script."""

TASKS = {"vmrnet": "MomentTask", "icca": "PairTask", "dual_encoding": "CaptionTask"}
"""Each model's module in this package, and the task in it."""

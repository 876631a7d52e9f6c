"""What a run learned: its results, its page, its mistakes, and how runs compare."""

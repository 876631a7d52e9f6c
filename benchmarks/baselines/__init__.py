"""Plain implementations. Tests also check ours against them."""

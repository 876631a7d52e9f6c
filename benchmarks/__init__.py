"""Side-by-side timings against what a competent user would write or pick."""

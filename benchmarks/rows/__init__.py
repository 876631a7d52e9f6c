"""The timed rows, by subject."""

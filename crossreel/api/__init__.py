"""One function a command. Imports are inside them, so that each loads only what it needs."""

"""The state of the current process: its memory, caches, libraries and timeout."""

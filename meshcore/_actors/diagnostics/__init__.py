"""Watching the rest. The other parts work without it, and only the node imports it."""

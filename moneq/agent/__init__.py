"""The sampling process. There is one on each node."""

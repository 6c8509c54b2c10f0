"""Finds the node's sensors, and tries each one."""

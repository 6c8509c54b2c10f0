"""Reads the logs of other tools."""

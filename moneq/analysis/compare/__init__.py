"""Compares two sets of runs."""

"""Checks a run's sensors against each other."""

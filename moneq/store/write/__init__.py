"""Writes a run's file."""

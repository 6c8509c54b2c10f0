"""Builds a run's file from a log."""

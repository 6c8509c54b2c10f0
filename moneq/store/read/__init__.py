"""Reads a run's file."""

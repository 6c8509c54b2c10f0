"""Turns the spool into a bundle, and gets that into the run's file."""

"""Turns the lines of a text log into samples."""

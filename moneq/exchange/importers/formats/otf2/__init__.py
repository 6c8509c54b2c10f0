"""Reads OTF2 traces."""

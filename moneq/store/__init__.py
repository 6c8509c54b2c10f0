"""Bundles to HDF5 and back. docs/format.md describes the file."""

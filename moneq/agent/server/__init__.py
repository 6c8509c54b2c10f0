"""Answers the ranks of a node, with or without MPI."""

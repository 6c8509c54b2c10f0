"""Fits models of power and time, and predicts from them."""

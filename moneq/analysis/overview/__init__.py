"""Reduces a run's timelines to what a plot can show."""

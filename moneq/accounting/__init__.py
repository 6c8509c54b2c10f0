"""What the numbers mean: which sensors are sound, what is counted, whose it is, and how sure."""

"""Places the activity of GPUs under their rooflines."""

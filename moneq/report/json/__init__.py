"""Reports as JSON, whose keys are public."""

"""Small modules that every stage shares. They use the standard library alone."""

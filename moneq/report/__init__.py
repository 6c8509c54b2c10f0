"""Shows runs and their analyses as text, JSON, pages and figures."""

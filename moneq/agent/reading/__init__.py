"""Opens one back end's sensors and reads them, in the agent or in a worker."""

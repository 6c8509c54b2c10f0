"""Runs the sampler, which fills the node's spool."""

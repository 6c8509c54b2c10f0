"""The run's file, and the bundles that it is made from. docs/reference/format.md describes it."""

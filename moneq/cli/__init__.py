"""The moneq command. A subcommand is one file, with `add_arguments` and `run`."""

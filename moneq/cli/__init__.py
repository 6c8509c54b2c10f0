"""The moneq command. Each subcommand is one file."""

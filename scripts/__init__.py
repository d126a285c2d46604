"""The `fa-models` command: one module a subcommand."""

"""The `fa-models` command, with one module for each subcommand."""

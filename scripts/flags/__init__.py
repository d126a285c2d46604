"""Each subcommand's help and flags. Nothing here imports torch, so `--help` and a bad flag answer at once."""

from . import bench, chat, doctor, export, generate, serve

# Each has `add_arguments(parser)`, and its docstring is its help. The module of the same name in scripts/ has
# `run(args)`, which may return an exit status.
SUBCOMMANDS = (generate, chat, serve, export, bench, doctor)

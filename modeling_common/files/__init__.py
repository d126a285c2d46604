"""Finding and reading a checkpoint's files, in a folder or on the hub."""

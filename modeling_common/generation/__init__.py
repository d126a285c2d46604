"""`generate` and its parts."""

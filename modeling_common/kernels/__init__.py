"""This project's own kernels, which know nothing of modules."""

"""The Triton kernels. `card.py` can be imported without Triton, and the other modules need it."""

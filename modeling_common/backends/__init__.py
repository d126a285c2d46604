"""Attention backends, reached only through `attention.py`."""

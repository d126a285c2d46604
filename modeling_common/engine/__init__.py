"""Sequences in the slots of a static cache: scheduling, sampling, stopping and speculation."""

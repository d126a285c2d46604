"""Tensor parallelism on torch.distributed."""

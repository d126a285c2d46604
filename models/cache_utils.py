"""The caches, where transformers scripts look for them."""

from .modeling_common.padded.cache import DynamicCache, StaticCache

# One cache serves every mix of full and sliding layers.
HybridCache = SlidingWindowCache = StaticCache

__all__ = ["DynamicCache", "HybridCache", "SlidingWindowCache", "StaticCache"]

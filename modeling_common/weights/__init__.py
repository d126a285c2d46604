"""How weights are held: their memory, and the quantised formats behind `Linear` and `Embedding`."""

from .formats import FORMATS, Format
from .inventory import is_quantized, memory_footprint, stored_tensors, unwrap
from .quantized import QuantizedWeight

__all__ = ["FORMATS", "Format", "QuantizedWeight", "is_quantized", "memory_footprint", "stored_tensors", "unwrap"]

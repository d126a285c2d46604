"""The quantised formats, under GGUF's names. A new one is a file here and a row of the table."""

from . import q4_0, q4_k, q5_0, q5_k, q6_k, q8_0
from .format import Format

__all__ = ["FORMATS", "Format"]

FORMATS = {
    format.name: format
    for format in (
        Format("q8_0", 32, 34, q8_0.expand, q8_0.quantize),
        Format("q4_0", 32, 18, q4_0.expand, q4_0.quantize),
        Format("q5_0", 32, 22, q5_0.expand),
        Format("q4_K", 256, 144, q4_k.expand),
        Format("q5_K", 256, 176, q5_k.expand),
        Format("q6_K", 256, 210, q6_k.expand),
    )
}

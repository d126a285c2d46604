"""Random blocks of every format, and what the gguf package expands them to."""

import pytest
import torch

gguf = pytest.importorskip("gguf")

# Where each format keeps its float16 scales, and a size for them that makes weights of about 1.
SCALES = {
    "q8_0": ([0], 2**-6),
    "q4_0": ([0], 2**-2),
    "q5_0": ([0], 2**-3),
    "q4_K": ([0, 2], 2**-8),
    "q5_K": ([0, 2], 2**-9),
    "q6_K": ([208], 2**-10),
}


def gguf_type(name):
    return gguf.GGMLQuantizationType[name.upper()]


def random_blocks(name, rows, columns, size=1.0):
    """uint8 (rows, row bytes), in which every bit but the scales' is a toss of a coin."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf_type(name)]
    blocks = torch.randint(256, (rows * columns // block_size, block_bytes), dtype=torch.uint8)
    offsets, unit = SCALES[name]
    for offset in offsets:
        blocks[:, offset : offset + 2] = (torch.randn(len(blocks), 1) * unit * size).half().view(torch.uint8)
    return blocks.view(rows, -1)


def expanded(name, blocks):
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf_type(name)))

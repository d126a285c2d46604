"""Pieces that several kernels use.

Arithmetic is done in float32, since the interpreter gets bfloat16's wrong. No program reads what another one writes
in the same launch, so running them one after another, as the interpreter does, hides no race.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .card import is_interpreting

INTERPRETED = tl.constexpr(is_interpreting())
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def take_turn(OVERLAPS: tl.constexpr):
    """Lets the next kernel start, and waits for the earlier ones to end. Every program calls it before any access."""
    if OVERLAPS:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(start, size):
    """Asks for `size` bytes to be brought into the second cache level. Needs sm90."""
    tl.inline_asm_elementwise(
        """{
        .reg .pred is_first;
        mov.u32 $0, %tid.x;
        setp.eq.u32 is_first, $0, 0;
        @is_first cp.async.bulk.prefetch.L2.global [$1], $2;
        }""",
        "=&r,l,r",
        [start.to(tl.int64) & -16, size & -16],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def dot(left, right, total):
    if INTERPRETED:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total)


@triton.jit
def tanh(x):
    return 1 - 2 / (1 + tl.exp2(tl.minimum(x * (2 * LOG2_E), 64.0)))


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """Both activations are x times a sigmoid."""
    slope = x
    if ACTIVATION == "gelu_tanh":
        slope = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    return x / (1 + tl.exp2(tl.minimum(slope * -LOG2_E, 126.0)))


@triton.jit
def put(pointers, x, mask):
    """Stores x, and returns it as rounded. So a fused kernel goes on with what a separate one would have read."""
    rounded = x.to(pointers.dtype.element_ty)
    tl.store(pointers, rounded, mask)
    return rounded.to(tl.float32)

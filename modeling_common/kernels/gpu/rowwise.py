"""What lies between the products of a step: norms, residual adds and the gate. Tensors are (tokens, width)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .card import Card
from .launch import Launch, describe, is_same
from .primitives import activate, put, take_turn

GATE_BLOCK = 1024


@dataclass
class Norm:
    weight: Tensor
    eps: float
    weight_offset: float
    out: Tensor

    def apply(self, x: Tensor) -> Tensor:
        normalised = F.rms_norm(x.float(), self.weight.shape, eps=self.eps)
        return self.out.copy_(normalised * (self.weight.float() + self.weight_offset))


@dataclass
class NormsAndSum(Launch):
    """A norm, a residual add and another norm, or any of them. Gemma-2 has all three in a row."""

    x: Tensor
    before: Norm | None = None
    residual: Tensor | None = None
    total: Tensor | None = None
    after: Norm | None = None

    @property
    def kind(self) -> str:
        stages = {"norm": self.before, "add": self.total, "next norm": self.after}
        return f"{', '.join(name for name, stage in stages.items() if stage is not None)} of {describe(self.x)}"

    @property
    def outputs(self) -> list[Tensor]:
        stages = (self.before.out if self.before else None, self.total, self.after.out if self.after else None)
        return [out for out in stages if out is not None]

    def absorb(self, following: Launch) -> bool:
        if not isinstance(following, NormsAndSum) or self.after is not None:
            return False
        last = self.outputs[-1]
        if following.before is not None:
            if self.total is not None and is_same(following.x, last) and not self.writes(following.before.weight):
                self.after = following.before
            return self.after is not None
        assert following.residual is not None
        for ours, other in ((following.x, following.residual), (following.residual, following.x)):
            if self.total is None and is_same(ours, last) and not self.writes(other):
                self.residual, self.total = other, following.total
                return True
        return False

    def run_kernel(self, card: Card) -> None:
        tokens, width = self.x.shape
        before, after = (
            (norm.weight, norm.out, float(norm.eps), float(norm.weight_offset)) if norm else (None, None, 0.0, 0.0)
            for norm in (self.before, self.after)
        )
        block = triton.next_power_of_2(width)
        arguments = (self.x, self.x.stride(0), *before, self.residual, self.total, *after)
        card.launch(
            norms_and_sum, (tokens,), *arguments, WIDTH=width, BLOCK=block, num_warps=min(16, block // 256 or 1)
        )

    def run_operators(self) -> None:
        x = self.before.apply(self.x) if self.before else self.x
        if self.residual is not None:
            x = torch.add(x, self.residual, out=self.total)
        if self.after:
            self.after.apply(x)


@triton.jit
def _normalise(x, weight, eps, weight_offset, WIDTH: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps) * (weight.to(tl.float32) + weight_offset)


@triton.jit
def norms_and_sum(
    x, x_token, weight, normed, eps, offset, residual, total, next_weight, next_normed, next_eps, next_offset,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    take_turn(OVERLAPS)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    places, inside = token * WIDTH + columns, columns < WIDTH
    # Every load comes before the first store, so that they are all in flight together.
    row = tl.load(x + token * x_token + columns, inside, other=0.0).to(tl.float32)
    if next_weight is not None:
        next_scales = tl.load(next_weight + columns, inside, other=0.0)
    if residual is not None:
        addend = tl.load(residual + places, inside, other=0.0)
    if weight is not None:
        scales = tl.load(weight + columns, inside, other=0.0)
        row = put(normed + places, _normalise(row, scales, eps, offset, WIDTH), inside)
    if residual is not None:
        row = put(total + places, row + addend.to(tl.float32), inside)
    if next_weight is not None:
        put(next_normed + places, _normalise(row, next_scales, next_eps, next_offset, WIDTH), inside)


@dataclass
class Gating(Launch):
    gates: Tensor
    values: Tensor
    activation: str
    out: Tensor

    @property
    def kind(self) -> str:
        return f"{self.activation} gate of {describe(self.out)}"

    @property
    def outputs(self) -> list[Tensor]:
        return [self.out]

    def run_kernel(self, card: Card) -> None:
        tokens, width = self.out.shape
        arguments = (self.gates, self.gates.stride(0), self.values, self.values.stride(0), self.out)
        grid = (tokens, triton.cdiv(width, GATE_BLOCK))
        card.launch(gate, grid, *arguments, ACTIVATION=self.activation, WIDTH=width, BLOCK=GATE_BLOCK, num_warps=4)

    def run_operators(self) -> None:
        active = F.silu(self.gates) if self.activation == "silu" else F.gelu(self.gates, approximate="tanh")
        torch.mul(active, self.values, out=self.out)


@triton.jit
def gate(
    gates, gates_token, values, values_token, out,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    take_turn(OVERLAPS)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    active = activate(tl.load(gates + token * gates_token + columns, inside).to(tl.float32), ACTIVATION)
    factors = tl.load(values + token * values_token + columns, inside).to(tl.float32)
    put(out + token * WIDTH + columns, active * factors, inside)

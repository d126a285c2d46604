"""Products of a few tokens with weight matrices, which cost what reading the weights costs.

One launch multiplies the same tokens by up to three matrices, or by two and applies the gate to the results.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .blocks import levels_of, read_octets
from .card import MOST_REGISTERS, Card
from .launch import Launch, describe, is_same
from .primitives import activate, dot, put, take_turn
from .rowwise import Gating

TOKEN_TILE = 16  # the least that the matrix units take
EXPANDED_AT_ONCE = 2**26  # weights


class Tiling(NamedTuple):
    rows: int  # of a matrix, for each program
    columns: int
    warps: int
    stages: int
    registers: int = MOST_REGISTERS


def tiling_for(tokens: int, format: str, outputs: int, card: Card) -> Tiling:
    """The best of those that were timed on an H200. The last one fits 99 KiB of shared memory."""
    if format != "dense":
        return Tiling(4, 1024, 4, 1) if tokens == 1 else Tiling(16, 512, 4, 1)
    if tokens == 1:
        return Tiling(2, 2048, 4, 1)
    return Tiling(64, 256, 4, 4) if card.capability == 90 and outputs >= 3072 else Tiling(32, 256, 4, 4)


class BlockFormat(Protocol):
    @property
    def name(self) -> str: ...

    def row_bytes(self, columns: int) -> int: ...

    def to_floats(self, blocks: Tensor) -> Tensor: ...


@dataclass
class Matrix:
    data: Tensor  # contiguous: (outputs, inputs), or GGUF's uint8 (outputs, row bytes)
    bias: Tensor | None
    blocks: BlockFormat | None = None

    @property
    def format(self) -> str:
        return self.blocks.name if self.blocks else "dense"

    @property
    def words(self) -> Tensor:
        return self.data.view(-1).view(torch.uint32) if self.blocks else self.data

    def floats(self) -> Tensor:
        return self.blocks.to_floats(self.data) if self.blocks else self.data

    def pieces(self, inputs: int) -> Iterator["Matrix"]:
        """Runs of rows that are small enough to expand."""
        step = max(1, EXPANDED_AT_ONCE // inputs // 16) * 16 if self.blocks else len(self.data)
        for first in range(0, len(self.data), step):
            rows = slice(first, first + step)
            yield Matrix(self.data[rows], None if self.bias is None else self.bias[rows], self.blocks)


@dataclass
class Products(Launch):
    x: Tensor  # (tokens, inputs)
    matrices: list[Matrix]
    products: list[Tensor]  # (tokens, outputs) for each matrix
    gating: Gating | None = None

    @property
    def kind(self) -> str:
        sizes = " and ".join(f"{len(m.data)}{' with bias' * (m.bias is not None)}" for m in self.matrices)
        gating = f", {self.gating.activation} gate" if self.gating else ""
        tokens = "one token" if len(self.x) == 1 else "several tokens" if len(self.x) <= TOKEN_TILE else "many tokens"
        return f"{self.matrices[0].format} product for {tokens} of {describe(self.x[0])} to {sizes}{gating}"

    @property
    def outputs(self) -> list[Tensor]:
        return self.products + (self.gating.outputs if self.gating else [])

    def absorb(self, following: Launch) -> bool:
        if self.gating is not None:
            return False
        if isinstance(following, Gating):
            if len(self.products) == 2 and all(map(is_same, self.products, (following.gates, following.values))):
                self.gating = following
            return self.gating is not None
        if not isinstance(following, Products) or len(self.matrices) == 3 or not is_same(following.x, self.x):
            return False
        ours, (new,) = self.matrices[0], following.matrices
        if new.format != ours.format or (new.bias is None) != (ours.bias is None) or self.writes(new.data, new.bias):
            return False
        self.matrices.append(new)
        self.products += following.products
        return True

    def run_kernel(self, card: Card) -> None:
        (tokens, inputs), first = self.x.shape, self.matrices[0]
        sizes = [len(matrix.data) for matrix in self.matrices]
        tiling = tiling_for(tokens, first.format, sum(sizes), card)
        programs = sum(triton.cdiv(size, tiling.rows) for size in (sizes[:1] if self.gating else sizes))
        operands: list[tuple[Tensor | None, ...]]
        operands = [(m.words, m.bias, out) for m, out in zip(self.matrices, self.products, strict=True)]
        operands += [(None, None, None)] * (3 - len(operands))
        card.launch(
            products,
            (programs * triton.cdiv(tokens, TOKEN_TILE),),
            *(self.x, self.x.stride(0), tokens, *operands[0], *operands[1], *operands[2]),
            self.gating and self.gating.out,
            **dict(zip(("FIRST", "SECOND", "THIRD"), [*sizes, 0, 0], strict=False)),
            ACTIVATION=self.gating and self.gating.activation,
            FORMAT=first.format,
            INPUTS=inputs,
            ROW_BYTES=first.data.shape[1] * first.data.itemsize,
            TOKENS=1 if tokens == 1 else TOKEN_TILE,
            ROWS=tiling.rows,
            COLUMNS=min(tiling.columns, max(16, triton.next_power_of_2(inputs))),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            maxnreg=tiling.registers,
        )

    def run_operators(self) -> None:
        for matrix, out in zip(self.matrices, self.products, strict=True):
            pieces = matrix.pieces(self.x.shape[1])
            torch.cat([F.linear(self.x, piece.floats().to(out.dtype), piece.bias) for piece in pieces], dim=1, out=out)
        if self.gating:
            self.gating.run_operators()


@dataclass
class Expansion(Launch):
    """Blocks to floats, for a product that is large enough for cuBLAS."""

    matrix: Matrix
    out: Tensor

    @property
    def kind(self) -> str:
        return f"{self.matrix.format} expansion to {describe(self.out)}"

    @property
    def outputs(self) -> list[Tensor]:
        return [self.out]

    def run_kernel(self, card: Card) -> None:
        (outputs, inputs), matrix = self.out.shape, self.matrix
        sizes = {"INPUTS": inputs, "ROW_BYTES": matrix.data.shape[1], "ROWS": 4, "COLUMNS": 1024}
        grid = (triton.cdiv(outputs, sizes["ROWS"]), triton.cdiv(inputs, sizes["COLUMNS"]))
        card.launch(expand, grid, matrix.words, self.out, outputs, FORMAT=matrix.format, **sizes, num_warps=4)

    def run_operators(self) -> None:
        self.out.copy_(self.matrix.floats())


@triton.jit(do_not_specialize=["outputs"])
def expand(
    matrix, out, outputs, FORMAT: tl.constexpr, INPUTS: tl.constexpr, ROW_BYTES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    take_turn(OVERLAPS)
    first_row, start = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    matrix += tl.program_id(0) * (ROWS * ROW_BYTES // 4)
    weights = _expanded(matrix, outputs - 1 - first_row, start, FORMAT, INPUTS, ROW_BYTES, ROWS, COLUMNS)
    rows = tl.minimum(first_row + tl.arange(0, ROWS), outputs - 1)
    columns = start + tl.arange(0, COLUMNS)[None, :]
    put(out + rows[:, None] * INPUTS + columns, weights, columns < INPUTS)


@triton.jit(do_not_specialize=["tokens"])
def products(
    x, x_token, tokens, matrix, bias, out, second, second_bias, second_out, third, third_bias, third_out, gated,
    FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, ACTIVATION: tl.constexpr,
    FORMAT: tl.constexpr, INPUTS: tl.constexpr, ROW_BYTES: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    tile, token = tl.program_id(0), tl.arange(0, TOKENS)[None, :]
    if TOKENS > 1:  # neighbouring programs take the same weights, which then come from the cache
        token_tiles = (tokens + TOKENS - 1) // TOKENS
        token += tile % token_tiles * TOKENS
        tile //= token_tiles
    outputs = tl.full((), FIRST, tl.int32)
    if gated is None and second is not None:  # the programs are dealt out to the matrices in order
        if tile >= (FIRST + ROWS - 1) // ROWS:
            tile -= (FIRST + ROWS - 1) // ROWS
            matrix, out, outputs = second, second_out, tl.full((), SECOND, tl.int32)
            if bias is not None:
                bias = second_bias
            if third is not None:
                if tile >= (SECOND + ROWS - 1) // ROWS:
                    tile -= (SECOND + ROWS - 1) // ROWS
                    matrix, out, outputs = third, third_out, tl.full((), THIRD, tl.int32)
                    if bias is not None:
                        bias = third_bias

    first_row = tile * ROWS
    # Past a matrix's end its last row is repeated, with the same result.
    last_row = outputs - 1 - first_row if FIRST % ROWS or SECOND % ROWS or THIRD % ROWS else ROWS - 1
    skipped = tile.to(tl.int64) * (ROWS * INPUTS if FORMAT == "dense" else ROWS * ROW_BYTES // 4)  # in elements
    is_token = token < tokens
    if TOKENS > 1:
        x += token.to(tl.int64) * x_token
    features = first_row + tl.minimum(tl.arange(0, ROWS), last_row)[:, None]
    places = token.to(tl.int64) * outputs + features
    result = _multiply(x, is_token, matrix + skipped, last_row, FORMAT, INPUTS, ROW_BYTES, ROWS, COLUMNS, OVERLAPS)
    result = _finish(result, bias, features, out + places, is_token)
    if gated is not None:
        factors = _multiply(x, is_token, second + skipped, last_row, FORMAT, INPUTS, ROW_BYTES, ROWS, COLUMNS, False)
        factors = _finish(factors, second_bias, features, second_out + places, is_token)
        put(gated + places, activate(result, ACTIVATION) * factors, is_token)


@triton.jit
def _finish(result, bias, features, out, is_token):
    if bias is not None:
        result += tl.load(bias + features).to(tl.float32)
    return put(out, result, is_token)


@triton.jit
def _multiply(
    x, is_token, matrix, last_row, FORMAT: tl.constexpr, INPUTS: tl.constexpr, ROW_BYTES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """(rows, tokens) in float32. It takes the program's turn."""
    if is_token.shape[1] == 1:
        # No step writes its weights, so the first of them are read while earlier kernels still run.
        tile = _read_tile(matrix, last_row, 0, FORMAT, INPUTS, ROW_BYTES, ROWS, COLUMNS)
        take_turn(OVERLAPS, IS_BRIEF=False)
        sums = _octet_sums(tile, x, 0, FORMAT, INPUTS, ROWS, COLUMNS)
        for start in range(COLUMNS, INPUTS, COLUMNS):
            tile = _read_tile(matrix, last_row, start, FORMAT, INPUTS, ROW_BYTES, ROWS, COLUMNS)
            sums += _octet_sums(tile, x, start, FORMAT, INPUTS, ROWS, COLUMNS)
        result = tl.sum(sums, 1, keep_dims=True)
    elif FORMAT == "dense":
        take_turn(OVERLAPS, IS_BRIEF=False)
        rows = tl.minimum(tl.arange(0, ROWS), last_row)[:, None]
        result = tl.full((ROWS, is_token.shape[1]), 0, tl.float32)
        # The grid has one axis, so the factor is 1. With a known bound, a short loop is unrolled until it spills.
        for start in range(0, INPUTS * tl.num_programs(1), COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            inputs = tl.load(x + columns[:, None], is_token & (columns < INPUTS)[:, None], other=0.0)
            weights = tl.load(matrix + rows * INPUTS + columns[None, :], (columns < INPUTS)[None, :], other=0.0)
            result = dot(weights, inputs, result)
    else:  # a tile has too few rows to share between the warps, so each takes a part of its columns
        take_turn(OVERLAPS, IS_BRIEF=False)
        PART: tl.constexpr = min(COLUMNS, 128)
        parts = tl.full((COLUMNS // PART, ROWS, is_token.shape[1]), 0, tl.float32)
        for start in range(0, INPUTS, COLUMNS):
            columns = start + tl.arange(0, COLUMNS // PART)[:, None, None] * PART + tl.arange(0, PART)[None, :, None]
            inputs = tl.load(x[None, :, :] + columns, is_token[None, :, :] & (columns < INPUTS), other=0.0)
            weights = _expanded(matrix, last_row, start, FORMAT, INPUTS, ROW_BYTES, ROWS, COLUMNS).to(inputs.dtype)
            parts = dot(tl.permute(tl.reshape(weights, (ROWS, COLUMNS // PART, PART)), (1, 0, 2)), inputs, parts)
        result = tl.sum(parts, 0)
    return result


@triton.jit
def _read_tile(
    matrix, last_row, start, FORMAT: tl.constexpr, INPUTS: tl.constexpr, ROW_BYTES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """ROWS by COLUMNS weights as they are stored, in octets: runs of eight. Past a row's end its last is repeated.

    One flat axis makes Triton give a thread the same octet of each row, so that they share their inputs.
    """
    index = tl.arange(0, ROWS * COLUMNS // 8)
    rows, octets = tl.minimum(index // (COLUMNS // 8), last_row), start // 8 + index % (COLUMNS // 8)
    if INPUTS % COLUMNS:
        octets = tl.minimum(octets, INPUTS // 8 - 1)
    if FORMAT == "dense":
        tile = (tl.load(matrix + (rows * INPUTS + octets * 8)[:, None] + tl.arange(0, 8)[None, :]),)
    else:
        tile = read_octets(matrix, rows, octets, FORMAT, ROW_BYTES)
    return tile


@triton.jit
def _octet_sums(tile, x, start, FORMAT: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """(ROWS, octets): each octet of a tile times one token's inputs."""
    columns = start + tl.arange(0, COLUMNS // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    inputs = tl.load(x + columns, columns < INPUTS, other=0.0) if INPUTS % COLUMNS else tl.load(x + columns)
    inputs = inputs.to(tl.float32)
    if FORMAT == "dense":
        sums = tl.sum(tl.reshape(tile[0], (ROWS, COLUMNS // 8, 8)).to(tl.float32) * inputs[None, :, :], 2)
    else:
        low, high, scale, offset = tile
        sums = tl.sum(tl.reshape(levels_of(low, high, FORMAT), (ROWS, COLUMNS // 8, 8)) * inputs[None, :, :], 2)
        sums = sums * tl.reshape(scale, sums.shape) - tl.sum(inputs, 1)[None, :] * tl.reshape(offset, sums.shape)
    return sums


@triton.jit
def _expanded(
    matrix, last_row, start, FORMAT: tl.constexpr, INPUTS: tl.constexpr, ROW_BYTES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A quantised tile as (ROWS, COLUMNS) in float32."""
    low, high, scale, offset = _read_tile(matrix, last_row, start, FORMAT, INPUTS, ROW_BYTES, ROWS, COLUMNS)
    return tl.reshape(levels_of(low, high, FORMAT) * scale[:, None] - offset[:, None], (ROWS, COLUMNS))

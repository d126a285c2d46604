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

from .blocks import read_octets
from .card import Card
from .launch import Launch, describe, is_same
from .primitives import activate, dot, prefetch, put, take_turn
from .rowwise import Gating

TOKEN_TILE = 16  # the least that the matrix units take
EXPANDED_AT_ONCE = 2**26  # weights


class Tiling(NamedTuple):
    rows: int  # of a matrix, for each program
    columns: int
    warps: int
    stages: int
    prefetched: int  # bytes of its rows that a program asks for while it waits for its input


def tiling_for(tokens: int, format: str, inputs: int, outputs: int) -> Tiling:
    if tokens > 1:
        return Tiling(32, 256, 4, 4 if format == "dense" else 1, 32768)
    return Tiling(4, 1024, 4, 1, 32768)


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
        tokens = "one token" if len(self.x) == 1 else "several tokens"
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
        tiling = tiling_for(tokens, first.format, inputs, sum(sizes))
        programs = sum(triton.cdiv(size, tiling.rows) for size in (sizes[:1] if self.gating else sizes))
        operands = [(m.words, m.bias, out) for m, out in zip(self.matrices, self.products, strict=True)]
        operands += [(None, None, None)] * (3 - len(operands))
        card.launch(
            products,
            (programs * triton.cdiv(tokens, TOKEN_TILE),),
            *(self.x, self.x.stride(0), tokens, *operands[0], *operands[1], *operands[2]),
            self.gating and self.gating.out,
            tiling.prefetched,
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
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), outputs - 1)
    start = tl.program_id(1) * COLUMNS
    weights = _expanded(matrix, rows, start, FORMAT, INPUTS, ROW_BYTES, COLUMNS)
    columns = start + tl.arange(0, COLUMNS)[None, :]
    put(out + rows[:, None] * INPUTS + columns, weights, columns < INPUTS)


@triton.jit(do_not_specialize=["tokens", "prefetched"])
def products(
    x, x_token, tokens, matrix, bias, out, second, second_bias, second_out, third, third_bias, third_out, gated,
    prefetched, FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, ACTIVATION: tl.constexpr,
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
    rows = tl.arange(0, ROWS)
    if FIRST % ROWS or SECOND % ROWS or THIRD % ROWS:
        rows = tl.minimum(rows, outputs - 1 - first_row)  # the last one is repeated, with the same result
    skipped = tile.to(tl.int64) * (ROWS * INPUTS if FORMAT == "dense" else ROWS * ROW_BYTES // 4)  # in elements
    if OVERLAPS and prefetched > 0:  # no kernel writes weights, so they can be fetched while the one before still runs
        size = tl.minimum(tl.minimum(outputs - first_row, ROWS) * ROW_BYTES, prefetched)
        prefetch(matrix + skipped, size)
        if gated is not None:
            prefetch(second + skipped, size)
    take_turn(OVERLAPS)

    is_token = token < tokens
    if TOKENS > 1:
        x += token.to(tl.int64) * x_token
    features = first_row + rows[:, None]
    places = token.to(tl.int64) * outputs + features
    result = _multiply(x, is_token, matrix + skipped, rows, FORMAT, INPUTS, ROW_BYTES, COLUMNS)
    result = _finish(result, bias, features, out + places, is_token)
    if gated is not None:
        factors = _multiply(x, is_token, second + skipped, rows, FORMAT, INPUTS, ROW_BYTES, COLUMNS)
        factors = _finish(factors, second_bias, features, second_out + places, is_token)
        put(gated + places, activate(result, ACTIVATION) * factors, is_token)


@triton.jit
def _finish(result, bias, features, out, is_token):
    if bias is not None:
        result += tl.load(bias + features).to(tl.float32)
    return put(out, result, is_token)


@triton.jit
def _multiply(
    x,
    is_token,
    matrix,
    rows,
    FORMAT: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """(rows, tokens) in float32."""
    ROWS: tl.constexpr = rows.shape[0]
    IS_RAGGED: tl.constexpr = INPUTS % COLUMNS != 0
    if is_token.shape[1] == 1:  # each thread keeps its own sums until the end
        sums = tl.full((COLUMNS // 8, ROWS), 0, tl.float32)
        for start in range(0, INPUTS // 8, COLUMNS // 8):
            octets = start + tl.arange(0, COLUMNS // 8)[:, None]
            columns = octets[:, :, None] * 8 + tl.arange(0, 8)[None, None, :]
            inside = columns < INPUTS if IS_RAGGED else tl.full(columns.shape, True, tl.int1)
            inputs = tl.load(x + columns, inside, other=0.0).to(tl.float32)
            if FORMAT == "dense":
                weights = tl.load(matrix + columns + rows[None, :, None] * INPUTS, inside, other=0.0)
                sums += tl.sum(weights.to(tl.float32) * inputs, 2)
            else:
                octets = tl.minimum(octets, INPUTS // 8 - 1) if IS_RAGGED else octets
                levels, scale, offset = read_octets(matrix, rows[None, :], octets, FORMAT, ROW_BYTES)
                sums += tl.sum(levels * inputs, 2) * scale
                sums -= tl.sum(inputs, 2) * offset
        result = tl.sum(sums, 0)[:, None]
    else:
        result = tl.full((ROWS, is_token.shape[1]), 0, tl.float32)
        for start in range(0, INPUTS, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            inputs = tl.load(x + columns[:, None], is_token & (columns < INPUTS)[:, None], other=0.0)
            if FORMAT == "dense":
                weights = tl.load(
                    matrix + rows[:, None] * INPUTS + columns[None, :], (columns < INPUTS)[None, :], other=0.0
                )
            else:
                weights = _expanded(matrix, rows, start, FORMAT, INPUTS, ROW_BYTES, COLUMNS).to(inputs.dtype)
            result = dot(weights, inputs, result)
    return result


@triton.jit
def _expanded(
    matrix, rows, start, FORMAT: tl.constexpr, INPUTS: tl.constexpr, ROW_BYTES: tl.constexpr, COLUMNS: tl.constexpr
):
    """(rows, COLUMNS) in float32. Past a row's end its last weights are repeated."""
    octets = tl.minimum(start // 8 + tl.arange(0, COLUMNS // 8)[:, None], INPUTS // 8 - 1)
    levels, scale, offset = read_octets(matrix, rows[None, :], octets, FORMAT, ROW_BYTES)
    weights = levels * scale[:, :, None] - offset[:, :, None]
    return tl.reshape(tl.permute(weights, (1, 0, 2)), (rows.shape[0], COLUMNS))

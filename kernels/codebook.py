"""Residual vector quantisation in float32: vectors to codes, and codes to vectors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.triton_api import cdiv, jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import row_warps, tuned

_BLOCK_CODES = 64


@dataclass(frozen=True, eq=False)
class Codebooks:
    """A residual quantiser's codebooks, as `pack_codebooks` lays them out for `nearest_codes`."""

    vectors: Tensor  # [K, size, D]
    offsets: Tensor  # [K, size]: half of each squared length. The nearest to x has the least offset - x . vector


def pack_codebooks(vectors: Tensor) -> Codebooks:
    return Codebooks(vectors.contiguous(), vectors.square().sum(2) / 2)


@checked()
def codebook_sum(codes: Tensor, tables: Tensor) -> Tensor:
    """Sums tables[k, codes[:, k]] over k, to [N, D], for `tables` [K, size, D]. Codes are clamped to the table."""
    if not use_triton(tables):
        return codebook_sum_reference(codes, tables)
    books, size, dim = tables.shape
    out = tables.new_empty((len(codes), dim))
    _sum_codes[(len(codes),)](codes.contiguous(), tables.contiguous(), out, books, size, dim, next_power_of_2(dim))
    return out


def codebook_sum_reference(codes: Tensor, tables: Tensor) -> Tensor:
    books, size, _ = tables.shape
    return tables[torch.arange(books, device=codes.device), codes.clamp(0, size - 1)].sum(1)


@checked()
def nearest_codes(x: Tensor, books: Codebooks) -> Tensor:
    """Quantises [N, D] to int64 [N, K]. Each book codes what those before it left over. A tie goes to the lowest code.

    A row that is not finite gets codes that mean nothing, but are in range.
    """
    if not use_triton(x):
        return nearest_codes_reference(x, books)
    rows, (count, size, dim) = len(x), books.vectors.shape
    blocks = cdiv(size, _BLOCK_CODES)
    left = x.clone(memory_format=torch.contiguous_format)
    codes = x.new_empty((rows, count), dtype=torch.int64)
    scores, winners = x.new_empty((rows, blocks)), x.new_empty((rows, blocks), dtype=torch.int32)
    for book in range(count):
        shared = left, books.vectors, scores, winners, book, size, dim, blocks
        _score_codes[lambda s: (cdiv(rows, s["BLOCK_ROWS"]), blocks)](*shared, books.offsets, rows, _BLOCK_CODES)
        _choose_code[(rows,)](*shared, codes, count, next_power_of_2(blocks), next_power_of_2(dim))
    return codes


def nearest_codes_reference(x: Tensor, books: Codebooks) -> Tensor:
    codes = []
    for vectors, offsets in zip(books.vectors, books.offsets, strict=True):
        codes.append(torch.addmm(offsets, x, vectors.T, alpha=-1).argmin(1))
        x = x - vectors.index_select(0, codes[-1])
    return torch.stack(codes, 1)


@tuned(num_warps=row_warps("BLOCK_DIM", 4, 8))
@jit(varying=["codes_ptr"])
def _sum_codes(
    codes_ptr: tl.tensor,
    tables_ptr: tl.tensor,
    out_ptr: tl.tensor,
    BOOKS: tl.constexpr,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK_DIM)
    total = tl.zeros((BLOCK_DIM,), tl.float32)
    for book in tl.static_range(BOOKS):
        code = tl.minimum(tl.maximum(tl.load(codes_ptr + row * BOOKS + book), 0), SIZE - 1)
        total += tl.load(tables_ptr + (book * SIZE + code) * DIM + column, column < DIM, 0.0)
    tl.store(out_ptr + row * DIM + column, total, column < DIM)


@tuned(BLOCK_ROWS=(16, 32), BLOCK_DIM=(32, 32), num_warps=(4, 8))
@jit(varying=["book", "rows"])
def _score_codes(
    left_ptr: tl.tensor,
    vectors_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    book: tl.tensor,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCKS: tl.constexpr,
    offsets_ptr: tl.tensor,
    rows: tl.tensor,
    BLOCK_CODES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Finds the best of each block of codes, so that a book is spread over many programs even for one row."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    block = tl.program_id(1)
    code = block * BLOCK_CODES + tl.arange(0, BLOCK_CODES)[None, :]
    products = tl.zeros((BLOCK_ROWS, BLOCK_CODES), tl.float32)
    for base in range(0, DIM, BLOCK_DIM):
        column = base + tl.arange(0, BLOCK_DIM)
        x = tl.load(left_ptr + row[:, None] * DIM + column, (row[:, None] < rows) & (column[None, :] < DIM), 0.0)
        at = (book * SIZE + code) * DIM + column[:, None]
        vectors = tl.load(vectors_ptr + at, (code < SIZE) & (column[:, None] < DIM), 0.0)
        products = tl.dot(x, vectors, products, input_precision="ieee")  # one changed code changes all after it
    scores = tl.load(offsets_ptr + book * SIZE + code, code < SIZE, float("inf")) - products
    best = tl.min(scores, 1)
    tl.store(scores_ptr + row * BLOCKS + block, best, row < rows)
    tl.store(winners_ptr + row * BLOCKS + block, tl.min(tl.where(scores == best[:, None], code, SIZE), 1), row < rows)


@tuned(num_warps=row_warps("BLOCK_DIM", 4))
@jit(varying=["book"])
def _choose_code(
    left_ptr: tl.tensor,
    vectors_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    book: tl.tensor,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCKS: tl.constexpr,
    codes_ptr: tl.tensor,
    BOOKS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Picks the best of a row's blocks, and subtracts that code's vector from the row's residual."""
    row = tl.program_id(0)
    block = tl.arange(0, BLOCK)
    scores = tl.load(scores_ptr + row * BLOCKS + block, block < BLOCKS, float("inf"))
    winners = tl.load(winners_ptr + row * BLOCKS + block, block < BLOCKS, SIZE)
    code = tl.minimum(tl.min(tl.where(scores == tl.min(scores, 0), winners, SIZE), 0), SIZE - 1)  # NaN equals nothing
    tl.store(codes_ptr + row * BOOKS + book, code.to(tl.int64))
    column = tl.arange(0, BLOCK_DIM)
    left = left_ptr + row * DIM + column
    vector = tl.load(vectors_ptr + (book * SIZE + code) * DIM + column, column < DIM, 0.0)
    tl.store(left, tl.load(left, column < DIM, 0.0) - vector, column < DIM)

"""Matrix products in fp8, with a scale for each row of the weight and of the activations."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from antiphon.kernels.pages import FP8, FP8_MOST
from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.triton_api import constant, jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import row_warps, tuned

_LEAST_SCALE = 1e-12  # of a row of zeros
_MOST, _LEAST = constant(FP8_MOST), constant(_LEAST_SCALE)


@dataclass(frozen=True, eq=False)
class Fp8Rows:
    """A matrix in fp8, with a scale for each row."""

    values: Tensor  # contiguous [N, D]
    scales: Tensor  # float32 [N, 1]

    @classmethod
    def empty(cls, rows: int, width: int, device: torch.device) -> Self:
        return cls(torch.empty(rows, width, dtype=FP8, device=device), torch.empty(rows, 1, device=device))

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def widened(self) -> Tensor:
        return self.values.float().mul_(self.scales)


Operand = Tensor | Fp8Rows  # what a `Linear` takes. A kernel that is given `fp8=True` makes the second


def new_operand(like: Tensor, width: int, fp8: bool) -> tuple[Operand, Tensor, Tensor | None]:
    """Allocates a kernel's result, and returns it with the two pointers that the kernel gives to `store_row`."""
    if not fp8:
        return (out := like.new_empty((len(like), width))), out, None
    return (rows := Fp8Rows.empty(len(like), width, like.device)), rows.values, rows.scales


@checked()
def to_fp8(x: Tensor) -> Fp8Rows:
    """Rounds [N, D] to fp8, for rows whose own kernel cannot."""
    if not use_triton(x):
        return to_fp8_reference(x)
    out, width = Fp8Rows.empty(len(x), x.shape[1], x.device), x.shape[1]
    _to_fp8[(len(x),)](x.contiguous(), out.values, out.scales, width, next_power_of_2(width))
    return out


def to_fp8_reference(x: Tensor) -> Fp8Rows:
    scales = (x.abs().amax(1, keepdim=True).float() / FP8_MOST).clamp_min_(_LEAST_SCALE)
    return Fp8Rows((x / scales).to(FP8).contiguous(), scales)


@checked()
def fp8_product(x: Fp8Rows, weight: Fp8Rows, bias: Tensor | None) -> Tensor:
    """Multiplies x by the weight's transpose, to bfloat16. 16 must divide both of the weight's sides."""
    if x.values.is_cpu:
        return fp8_product_reference(x, weight, bias)
    # Without fast accumulation, so that sums are float32, as in the reference.
    return torch._scaled_mm(x.values, weight.values.T, x.scales, weight.scales.view(1, -1), bias, None, torch.bfloat16)


def fp8_product_reference(x: Fp8Rows, weight: Fp8Rows, bias: Tensor | None) -> Tensor:
    product = x.widened() @ weight.widened().T
    return (product if bias is None else product + bias).bfloat16()


@jit()
def store_row(out_ptr: tl.tensor, scales_ptr: tl.tensor | None, x: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Stores this program's whole row, which is zero past WIDTH. With `scales_ptr`, it is stored in fp8."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, x.shape[0])
    if scales_ptr is not None:
        x = x.to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(x)) / _MOST, _LEAST)
        tl.store(scales_ptr + row, scale)
        x *= 1 / scale
    tl.store(out_ptr + row * WIDTH + column, x, column < WIDTH)


@tuned(num_warps=row_warps("BLOCK", 16, 32))
@jit()
def _to_fp8(
    x_ptr: tl.tensor, out_ptr: tl.tensor, scales_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH, 0.0)
    store_row(out_ptr, scales_ptr, x, WIDTH)

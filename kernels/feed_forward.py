"""What lies between a feed-forward block's two products: the activation, its gate, and the routing of experts."""

from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.kernels.fp8 import Fp8Rows, store_row, to_fp8_reference
from antiphon.kernels.support.checking import checked
from antiphon.kernels.support.root_mean import Unnormed, norm_factor, norm_factors, unnormed_arguments
from antiphon.kernels.support.triton_api import cdiv, constant, jit, next_power_of_2, tl, use_triton
from antiphon.kernels.support.tuning import row_warps, tuned

Shares = tuple[Tensor, int]  # from `route`, and an expert's width


class Activation(IntEnum):
    SILU = 0
    GELU_TANH = 1
    RELU_SQUARED = 2


_SILU, _GELU_TANH = constant(Activation.SILU), constant(Activation.GELU_TANH)


@checked()
def activate(
    x: Tensor, kind: Activation, *, gated: bool = False, unnormed: Unnormed | None = None, shares: Shares | None = None
) -> Tensor:
    """Applies an activation to [N, F]. If `gated`, the input is [N, 2F], gate first, and the result is kind(gate) * up.

    With `unnormed`, x is normed first. `shares` weigh the leading columns, an expert's width at a time.
    """
    if not use_triton(x):
        return activate_reference(x, kind, gated=gated, unnormed=unnormed, shares=shares)
    rows, width = len(x), x.shape[1] // (1 + gated)
    out = x.new_empty((rows, width))
    _activate[lambda s: (rows, cdiv(width, s["BLOCK"]))](
        x.contiguous(),
        out,
        None if shares is None else shares[0].contiguous(),
        **unnormed_arguments(unnormed),
        EXPERTS=0 if shares is None else shares[0].shape[1],
        EXPERT_WIDTH=0 if shares is None else shares[1],
        KIND=int(kind),
        GATED=gated,
        WIDTH=width,
    )
    return out


def activate_reference(
    x: Tensor, kind: Activation, *, gated: bool = False, unnormed: Unnormed | None = None, shares: Shares | None = None
) -> Tensor:
    wide = x.float() if unnormed is None else x * norm_factors(unnormed)
    y, *up = wide.chunk(1 + gated, 1)
    if kind is Activation.RELU_SQUARED:
        y = y.relu().square_()
    else:
        y = F.silu(y) if kind is Activation.SILU else F.gelu(y, approximate="tanh")
    if gated:
        y *= up[0]
    if shares is not None:
        each, width = shares
        y[:, : each.shape[1] * width].unflatten(1, (-1, width)).mul_(each[..., None])
    return y.to(x.dtype)


@checked()
def activate_to_fp8(x: Tensor, kind: Activation, *, gated: bool = False) -> Fp8Rows:
    """`activate`, for a product in fp8. A scale needs its whole row, so this has one program a row."""
    if not use_triton(x):
        return activate_to_fp8_reference(x, kind, gated=gated)
    width = x.shape[1] // (1 + gated)
    out = Fp8Rows.empty(len(x), width, x.device)
    _activate_to_fp8[(len(x),)](x.contiguous(), out.values, out.scales, int(kind), gated, width, next_power_of_2(width))
    return out


def activate_to_fp8_reference(x: Tensor, kind: Activation, *, gated: bool = False) -> Fp8Rows:
    return to_fp8_reference(activate_reference(x.float(), kind, gated=gated))


@checked()
def route(x: Tensor, router: Tensor, nudge: Tensor, chosen: int, scale: float) -> Tensor:
    """Routes rows [N, W] to experts. Returns their shares, float32 [N, E]. `router` [E, W], `nudge` [E] are float32.

    The `chosen` experts with the highest sigmoid(router . x) + nudge divide `scale` by their sigmoids. Others get 0.
    """
    if not use_triton(x):
        return route_reference(x, router, nudge, chosen, scale)
    experts, width = router.shape
    shares = router.new_empty((len(x), experts))
    _route[(len(x),)](
        *(x.contiguous(), router.contiguous(), nudge, shares, float(scale)),
        CHOSEN=chosen,
        EXPERTS=experts,
        WIDTH=width,
        BLOCK_EXPERTS=next_power_of_2(experts),
    )
    return shares


def route_reference(x: Tensor, router: Tensor, nudge: Tensor, chosen: int, scale: float) -> Tensor:
    scores = F.linear(x.float(), router).sigmoid_()
    best = (scores + nudge).topk(chosen, sorted=False).indices
    return torch.zeros_like(scores).scatter_(1, best, F.normalize(scores.gather(1, best), p=1, eps=1e-20) * scale)


@tuned(sm_100=1, BLOCK=(1024, 2048, 2048), num_warps=(4, 4, 8))
@jit()
def _activate(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shares_ptr: tl.tensor | None,
    unnormed_ptr: tl.tensor | None,
    eps: tl.tensor,
    UNNORMED: tl.constexpr,
    BLOCK_UNNORMED: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    source = x_ptr + row * (2 * WIDTH if GATED else WIDTH) + column
    factor = 1.0
    if unnormed_ptr is not None:
        factor = norm_factor(unnormed_ptr + row * UNNORMED, eps, UNNORMED, BLOCK_UNNORMED)
    y = _activated(source, inside, factor, KIND, GATED, WIDTH)
    if shares_ptr is not None:
        y *= tl.load(shares_ptr + row * EXPERTS + column // EXPERT_WIDTH, column < EXPERTS * EXPERT_WIDTH, 1.0)
    tl.store(out_ptr + row * WIDTH + column, y, inside)


@tuned(num_warps=row_warps("BLOCK", 16, 32))
@jit()
def _activate_to_fp8(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    source = x_ptr + tl.program_id(0).to(tl.int64) * (2 * WIDTH if GATED else WIDTH) + column
    store_row(out_ptr, scales_ptr, _activated(source, column < WIDTH, 1.0, KIND, GATED, WIDTH), WIDTH)


@jit()
def _activated(
    source: tl.tensor,
    inside: tl.tensor,
    factor: tl.tensor,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    x = tl.load(source, inside, 0.0).to(tl.float32) * factor
    if KIND == _SILU:
        y = x * tl.sigmoid(x)
    elif KIND == _GELU_TANH:  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        y = tl.where(x < 0, 0.0, x * x)
    if GATED:
        y *= tl.load(source + WIDTH, inside, 0.0).to(tl.float32) * factor
    return y


@tuned(BLOCK=(128, 256), num_warps=(8, 16))
@jit()
def _route(
    x_ptr: tl.tensor,
    router_ptr: tl.tensor,
    nudge_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    scale: tl.tensor,
    CHOSEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_EXPERTS)
    real = expert < EXPERTS
    products = tl.zeros((BLOCK_EXPERTS, BLOCK), tl.float32)
    for base in range(0, WIDTH, BLOCK):
        column = base + tl.arange(0, BLOCK)[None, :]
        x = tl.load(x_ptr + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        products += x * tl.load(router_ptr + expert[:, None] * WIDTH + column, real[:, None] & (column < WIDTH), 0.0)
    scores = tl.sigmoid(tl.sum(products, 1))
    merit = scores + tl.load(nudge_ptr + expert, real, float("-inf"))
    own, other = merit[:, None], merit[None, :]
    ahead = (other > own) | ((other == own) & (expert[None, :] < expert[:, None]))
    scores = tl.where(real & (tl.sum(ahead.to(tl.int32), 1) < CHOSEN), scores, 0.0)
    tl.store(shares_ptr + row * EXPERTS + expert, scores * (scale / tl.maximum(tl.sum(scores), 1e-20)), real)

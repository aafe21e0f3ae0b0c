"""A sine for Triton kernels. `tl.sin` keeps a table on the stack for huge arguments, and branches to reach it."""

from antiphon.kernels.support.triton_api import jit, tl


@jit()
def folded_sine(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """sin(x - n * pi) and the nearest whole n. For float32 below 10,000, within 3e-7."""
    n = tl.floor(x * 0.3183098861837907 + 0.5)
    x = x - n * 3.140625 - n * 9.67653589793e-4  # pi in two parts, of which the first multiplies without rounding
    square = x * x
    series = 1 / 362880 - square * (1 / 39916800)
    series = 1 / 120 + square * (square * series - 1 / 5040)
    return x + x * square * (square * series - 1 / 6), n


@jit()
def sine(x: tl.tensor) -> tl.tensor:
    folded, n = folded_sine(x)
    return tl.where(n.to(tl.int32) & 1 == 0, folded, -folded)

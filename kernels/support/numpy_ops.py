"""A decoder's small operations in numpy, for float32 on a CPU.

Between two matrix products the processor's caches are cold, and a call of numpy's then costs a fraction of torch's.
"""

import numpy as np
import torch
from torch import Tensor

ONE_THREAD = 2**18  # multiplications. Past this OpenBLAS starts threads of its own, which fight torch's


def serves(*tensors: Tensor) -> bool:
    return all(tensor.is_cpu and tensor.dtype == torch.float32 and not tensor.requires_grad for tensor in tensors)


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    rows = x.numpy()
    if residual is not None:
        x = torch.from_numpy(rows := rows + residual.numpy())
    normed = rows / np.sqrt(np.add.reduce(rows * rows, -1, keepdims=True) / rows.shape[-1] + eps)
    normed *= weight.numpy()
    return torch.from_numpy(normed), x


def rope_write(qkv: Tensor, cells: Tensor, k_pages: Tensor, v_pages: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (_, _, kv_heads, dim), tokens = k_pages.shape, len(qkv)
    x, halves, places = qkv.numpy().reshape(tokens, -1, dim), (tokens, -1, 2, dim // 2), cells.numpy()
    qk = x[:, :-kv_heads].reshape(halves)
    qk = (qk * cos.numpy().reshape(halves) + qk[:, :, ::-1] * sin.numpy().reshape(halves)).reshape(tokens, -1, dim)
    k_pages.numpy().reshape(-1, kv_heads, dim)[places] = qk[:, -kv_heads:]
    v_pages.numpy().reshape(-1, kv_heads, dim)[places] = x[:, -kv_heads:]
    return torch.from_numpy(qk[:, :-kv_heads])


def attend_once(q: Tensor, k_pages: Tensor, v_pages: Tensor, pages: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Attends from one query, [1, H, D], over its `pages` with an additive `mask`."""
    (_, _, kv_heads, dim), places = k_pages.shape, pages.numpy()
    k = k_pages.numpy().take(places, 0).reshape(-1, kv_heads, dim)
    v = v_pages.numpy().take(places, 0).reshape(-1, kv_heads, dim)
    scores = (q.numpy().reshape(kv_heads, -1, dim) * scale) @ k.transpose(1, 2, 0)
    scores += mask.numpy()
    scores -= np.maximum.reduce(scores, -1, keepdims=True, initial=-1e30)  # a padding row sees no key
    np.exp(scores, out=scores)
    out = scores @ v.transpose(1, 0, 2)
    out /= np.add.reduce(scores, -1, keepdims=True, initial=1e-30)
    return torch.from_numpy(out.reshape(1, -1, dim))

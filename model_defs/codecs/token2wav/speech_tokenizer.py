"""The S3 tokenizer, version 2: a 128-bin log-mel to speech codes at 25 Hz."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from antiphon.model_defs.base.model import Precision
from antiphon.model_defs.loading.checkpoint import GENERATED, Checkpoint, reading
from antiphon.model_defs.loading.onnx_file import read_onnx
from antiphon.model_defs.loading.weights import Loaders, Weights

FILE = "assets/token2wav/speech_tokenizer_v2_25hz.onnx"
MELS = 128

_HEAD_DIM = 64
_MEMORY_SIZE = 31
_DIGITS = 8  # of a code, in base 3

# The export numbered most tensors. Those in the blocks take their node's name; these are known only by their own.
_NAMES = {
    "onnx::Conv_2216": "conv1.weight",
    "onnx::Conv_2217": "conv1.bias",
    "onnx::Conv_2218": "conv2.weight",
    "onnx::Conv_2219": "conv2.bias",
    "onnx::MatMul_2536": "quantizer.project_in.weight",
    "quantizer.project_in.bias": "quantizer.project_in.bias",
}
_ROLES = {"MatMul": "weight", "Conv": "weight", "Mul": "weight", "Add": "bias", "Add_1": "bias"}


@dataclass(frozen=True)
class TokenizerConfig:
    width: int = 1280
    layers: int = 6


class SpeechTokenizer:
    def __init__(self, source: str, device: torch.device) -> None:
        c, weights = _open(source, device)
        self._convs = weights.affine("conv1", c.width, MELS, 3), weights.affine("conv2", c.width, c.width, 3)
        self._blocks = [_Block(c.width, weights / "blocks" / index) for index in range(c.layers)]
        self._project = weights.affine("quantizer.project_in", _DIGITS, c.width)
        weights.finish("/quantizer/*")  # the rounding's constants, and the way back up

    def __call__(self, mel: Tensor) -> Tensor:
        """Turns a log-mel [128, T] into codes, int64 [T / 4], rounded up."""
        digits = (self.levels(mel) * 0.999).round().long() + 1
        codes: Tensor = (digits * 3 ** torch.arange(_DIGITS, device=mel.device)).sum(1)
        return codes

    def levels(self, mel: Tensor) -> Tensor:
        """The codes' digits before rounding, [T / 4, 8], between -1 and 1."""
        x = mel
        for conv in self._convs:
            x = F.gelu(F.conv1d(x, *conv, stride=2, padding=1))
        x = x.T.contiguous()
        frequencies = 1 / 10_000 ** (torch.arange(0, _HEAD_DIM, 2, device=x.device) / _HEAD_DIM)
        angles = torch.arange(len(x), device=x.device)[:, None] * frequencies
        for block in self._blocks:
            x = block(x, angles.cos(), angles.sin())
        return torch.tanh(F.linear(x, *self._project))


class _Block:
    def __init__(self, width: int, weights: Weights) -> None:
        self._attention_norm = weights.affine("attn_ln", width)
        self._query = weights.affine("attn.query", width, width)
        self._key = weights.get("attn.key.weight", width, width)
        self._value = weights.affine("attn.value", width, width)
        self._out = weights.affine("attn.out", width, width)
        self._memory = weights.get("attn.fsmn_block.weight", width, 1, _MEMORY_SIZE)
        self._mlp_norm = weights.affine("mlp_ln", width)
        self._up = weights.affine("mlp.0", 4 * width, width)
        self._down = weights.affine("mlp.2", width, 4 * width)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def heads(x: Tensor) -> Tensor:
            return x.view(len(x), -1, _HEAD_DIM).transpose(0, 1)

        def rotated(x: Tensor) -> Tensor:
            low, high = heads(x).chunk(2, 2)
            return torch.cat((low * cos - high * sin, high * cos + low * sin), 2)

        normed = F.layer_norm(x, x.shape[1:], *self._attention_norm)
        queries, keys = rotated(F.linear(normed, *self._query)), rotated(F.linear(normed, self._key))
        values = F.linear(normed, *self._value)
        attended = F.scaled_dot_product_attention(queries, keys, heads(values))
        memory = values + F.conv1d(values.T, self._memory, padding=_MEMORY_SIZE // 2, groups=x.shape[1]).T
        x = x + F.linear(attended.transpose(0, 1).flatten(1), *self._out) + memory
        normed = F.layer_norm(x, x.shape[1:], *self._mlp_norm)
        return x + F.linear(F.gelu(F.linear(normed, *self._up)), *self._down)


def _open(source: str, device: torch.device) -> tuple[TokenizerConfig, Weights]:
    if source in GENERATED:
        c = TokenizerConfig() if source == "random" else TokenizerConfig(_HEAD_DIM, 1)
        return c, Weights(source, None, device, Precision.FLOAT32)
    path = Checkpoint(source).file(FILE)
    loaders = _loaders(path)
    blocks = {match[1] for name in loaders if (match := re.match(r"blocks\.(\d+)\.", name))}
    with reading(path):
        c = TokenizerConfig(len(loaders["conv1.bias"]()), max(len(blocks), 1))
    return c, Weights(str(path), loaders, device, Precision.FLOAT32)


def _loaders(path: Path) -> Loaders:
    nodes, stored = read_onnx(path)
    arrays = {}
    for node in nodes:
        *modules, operation = node.name.replace("/mlp/mlp.", "/mlp.").lstrip("/").split("/")
        for position, tensor in enumerate(node.input):
            if tensor not in stored:
                continue
            role = _ROLES.get(operation)
            if node.op_type == "LayerNormalization":
                role = "weight" if position == 1 else "bias"
            if tensor in _NAMES:
                name = _NAMES[tensor]
            elif role and node.name.startswith("/blocks."):
                name = ".".join((*modules, role))
            else:
                name = f"/quantizer/{tensor}" if "quantizer" in node.name else tensor
            arrays[name] = stored[tensor].T if stored[tensor].ndim == 2 else stored[tensor]  # MatMul's are [in, out]
    return {name: partial(torch.tensor, array) for name, array in arrays.items()}

"""The decoder of Llama, Mistral and Qwen, on paged attention."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from antiphon.kernels import Pages, paged_attention, rms_norm, rope_write, swiglu
from antiphon.kernels.feed_forward import Activation, activate_to_fp8
from antiphon.kernels.linear import Linear
from antiphon.kernels.rope import HeadNorms, Rotation
from antiphon.model_defs.base.memory import Memory, PagedKV, Span
from antiphon.model_defs.loading.checkpoint import require
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.networks.rotary import Rotary, frequencies
from antiphon.scheduler.errors import Unsupported

FAMILIES = "llama", "mistral", "qwen2", "qwen3"


@dataclass(frozen=True)
class LlamaConfig:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    positions: int
    eps: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    tied: bool = False
    head_norms: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    qkv_bias: bool = False  # as `attention_bias`, but the output has none
    window: int = 0  # keys that a position sees; 0 is all

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> Self:
        if config["model_type"] not in FAMILIES:
            raise Unsupported(f"the thinker must be one of {', '.join(FAMILIES)}, not {config['model_type']}")
        require("thinker", config, hidden_act="silu", use_sliding_window=False, quantization_config=None)
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        scaling = rope.get("rope_type", rope.get("type", "default"))
        if scaling not in ("default", "linear", "llama3"):
            raise Unsupported(f"the thinker's RoPE scaling is not supported: {scaling!r}")
        return cls(
            vocabulary=config["vocab_size"],
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            kv_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
            head_dim=config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
            positions=config["max_position_embeddings"],
            eps=config["rms_norm_eps"],
            rope_theta=rope.get("rope_theta") or config.get("rope_theta", 10_000.0),
            rope_scaling=None if scaling == "default" else rope,
            tied=config.get("tie_word_embeddings", False),
            head_norms=config["model_type"] == "qwen3",
            attention_bias=config.get("attention_bias", False),
            mlp_bias=config.get("mlp_bias", False),
            qkv_bias=config["model_type"] == "qwen2",
            window=(config.get("sliding_window") or 0) if config["model_type"] == "mistral" else 0,
        )

    def frequencies(self) -> Tensor:
        plain = frequencies(self.rope_theta, self.head_dim)
        if not (scaling := self.rope_scaling):
            return plain
        slowed: Tensor = plain / scaling["factor"]
        if "low_freq_factor" not in scaling:
            return slowed
        # Llama 3 slows only the frequencies that turn few times in the original context.
        turns = plain * scaling["original_max_position_embeddings"] / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        return torch.lerp(slowed, plain, ((turns - low) / (high - low)).clamp(0, 1))

    def cache(self, memory: Memory, name: str, tokens: int, dtype: torch.dtype) -> PagedKV:
        return PagedKV(
            memory, name, layers=self.layers, heads=self.kv_heads, head_dim=self.head_dim, tokens=tokens, dtype=dtype
        )


@dataclass(frozen=True, eq=False)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    eps: float
    head_norms: HeadNorms | None = None

    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None,
        pages: Pages,
        span: Span,
        rotation: Rotation | None = None,
        window: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """Applies the layer. The stream is x + residual, both going in and coming out: the next norm makes the sum."""
        normed, residual = rms_norm(x, self.attention_norm, self.eps, residual, self.qkv.fp8)
        queries = rope_write(self.qkv(normed), span.cells, pages, rotation, self.head_norms)
        x = self.out(paged_attention(queries, pages, span.layout, window=window).flatten(1))
        normed, residual = rms_norm(x, self.mlp_norm, self.eps, residual, self.gate_up.fp8)
        x = self.gate_up(normed)
        return self.down(activate_to_fp8(x, Activation.SILU, gated=True) if self.down.fp8 else swiglu(x)), residual


class Llama:
    """A decoder of Llama's family: embeddings in, normed hidden states out."""

    def __init__(self, config: LlamaConfig, layers: list[Layer], norm: Tensor, kv: PagedKV, window: int = 0) -> None:
        self._layers, self._norm, self.kv, self._window = layers, norm, kv, window
        self._rotation = Rotary(config.frequencies(), norm.device)
        self.width, self._eps, self._dtype = config.width, config.eps, norm.dtype

    @classmethod
    def load(cls, config: LlamaConfig, weights: Weights, kv: PagedKV) -> Self:
        """Loads the layers by transformers' names."""
        layers = [_load_layer(config, weights / "layers" / index) for index in range(config.layers)]
        return cls(config, layers, weights.get("norm.weight", config.width), kv, config.window)

    def __call__(self, x: Tensor, span: Span) -> Tensor:
        rotation, residual = self._rotation(span.positions), None
        for layer, pages in zip(self._layers, self.kv.layers, strict=True):
            x, residual = layer(x, residual, pages, span, rotation, self._window)
        return rms_norm(x, self._norm, self._eps, residual)[0]

    def move(self, slots: Tensor, sources: Tensor, targets: Tensor) -> None:
        """Moves cached tokens to other positions, and turns their keys to match. Each argument is [N]."""
        rotation = self._rotation(targets - sources)
        old, new = self.kv.cells(slots, sources), self.kv.cells(slots, targets)
        for pages in self.kv.layers:
            rope_write(pages.read(old, self._dtype).flatten(1), new, pages, rotation)


def _load_layer(c: LlamaConfig, weights: Weights) -> Layer:
    attention, mlp = weights / "self_attn", weights / "mlp"
    queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim
    head_norms = None
    if c.head_norms:
        head_norms = attention.get("q_norm.weight", c.head_dim), attention.get("k_norm.weight", c.head_dim), c.eps
    return Layer(
        weights.get("input_layernorm.weight", c.width),
        fused_linear(attention, c.width, c.attention_bias or c.qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys),
        fused_linear(attention, queries, c.attention_bias, o_proj=c.width),
        weights.get("post_attention_layernorm.weight", c.width),
        fused_linear(mlp, c.width, c.mlp_bias, gate_proj=c.mlp_width, up_proj=c.mlp_width),
        fused_linear(mlp, c.mlp_width, c.mlp_bias, down_proj=c.width),
        c.eps,
        head_norms,
    )


def fused_linear(weights: Weights, inputs: int, biased: bool, **outputs: int) -> Linear:
    weight = torch.cat([weights.get(f"{name}.weight", size, inputs) for name, size in outputs.items()])
    bias = torch.cat([weights.get(f"{name}.bias", size) for name, size in outputs.items()]) if biased else None
    return weights.layer_linear(weight, bias)

"""Nemotron-H: each layer is a norm and one mixer, which is Mamba-2, attention, an MLP or a mixture of experts."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from antiphon.kernels import paged_attention, rms_norm, rope_write
from antiphon.kernels.feed_forward import Activation, activate, activate_to_fp8, route
from antiphon.kernels.fp8 import Operand
from antiphon.kernels.mamba import MambaWeights, Rows, mamba
from antiphon.model_defs.base.memory import PagedKV, Span
from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.loading.checkpoint import require
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.networks.llama import fused_linear
from antiphon.model_defs.networks.snapshots import SNAPSHOTS, Snapshots
from antiphon.scheduler.errors import Unsupported

Mixer = tuple[Callable[[Operand, Span], Tensor], bool]  # and whether it takes its rows in fp8

_ACTIVATIONS = {"silu": Activation.SILU, "relu2": Activation.RELU_SQUARED}
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_KNOWN: dict[str, object] = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias"), False),
    **dict.fromkeys(("sliding_window", "moe_latent_size", "quantization_config")),
    "mamba_hidden_act": "silu",
    "use_conv_bias": True,
    "n_group": 1,
    "norm_topk_prob": True,
}


@dataclass(frozen=True)
class NemotronConfig:
    pattern: str  # M for Mamba, * for attention, - for an MLP, E for experts
    width: int
    mamba_heads: int
    mamba_head_dim: int
    state_size: int
    groups: int
    heads: int
    kv_heads: int
    head_dim: int
    activation: str
    mlp_width: int = 0
    experts: int = 0
    chosen_experts: int = 0
    expert_width: int = 0
    shared_width: int = 0
    expert_scale: float = 1.0
    taps: int = 4
    eps: float = 1e-5

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> Self:
        require("backbone", config, **_KNOWN, model_type="nemotron_h")
        pattern = config.get("hybrid_override_pattern") or "".join(_LETTERS[k] for k in config["layers_block_type"])
        if set(pattern) - set("M*-E") or not {"M", "*"} <= set(pattern):
            raise Unsupported(f"the backbone's pattern is not supported: {pattern!r}")
        if config["mlp_hidden_act"] not in _ACTIVATIONS:
            raise Unsupported(f"the backbone's mlp_hidden_act is not supported: {config['mlp_hidden_act']!r}")
        routed = config if "E" in pattern else defaultdict(int)
        return cls(
            pattern,
            width=config["hidden_size"],
            mamba_heads=config["mamba_num_heads"],
            mamba_head_dim=config["mamba_head_dim"],
            state_size=config["ssm_state_size"],
            groups=config.get("n_groups") or config["mamba_num_groups"],
            heads=config["num_attention_heads"],
            kv_heads=config["num_key_value_heads"],
            head_dim=config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
            activation=config["mlp_hidden_act"],
            mlp_width=config["intermediate_size"] if "-" in pattern else 0,
            experts=routed["n_routed_experts"],
            chosen_experts=routed["num_experts_per_tok"],
            expert_width=routed["moe_intermediate_size"],
            shared_width=routed["moe_shared_expert_intermediate_size"],
            expert_scale=config.get("routed_scaling_factor", 1.0),
            taps=config["conv_kernel"],
            eps=config["layer_norm_epsilon"],
        )

    @property
    def inner(self) -> int:
        return self.mamba_heads * self.mamba_head_dim

    @property
    def channels(self) -> int:
        """The channels of Mamba's convolution."""
        return self.inner + 2 * self.groups * self.state_size


class Nemotron:
    """A Nemotron-H decoder: embeddings in, normed hidden states out. Mamba's state can restart, but not roll back."""

    def __init__(self, c: NemotronConfig, weights: Weights, setup: Setup, name: str, tokens: int) -> None:
        memory, dtype, mambas = setup.memory, setup.precision.dtype, c.pattern.count("M")
        shape: dict[str, Any] = {"layers": c.pattern.count("*"), "heads": c.kv_heads, "head_dim": c.head_dim}
        self.kv = PagedKV(memory, f"{name}'s cache", **shape, tokens=tokens, dtype=dtype)
        tails = memory.slot_state(mambas, c.taps - 1, c.channels, dtype=dtype, fill=None, spare=SNAPSHOTS)
        state = memory.slot_state(mambas, c.mamba_heads, c.mamba_head_dim, c.state_size, fill=None, spare=SNAPSHOTS)
        self.snapshots = Snapshots(f"{name}.snapshot", self.kv.pool, [tails, state])
        self.width, self._eps = c.width, c.eps
        self._layers: list[tuple[Tensor, Mixer]] = []
        for index, letter in enumerate(c.pattern):
            own, nth = weights / "layers" / index / "mixer", c.pattern[:index].count(letter)
            if letter == "M":
                mixer = _mamba(c, own, tails[:, nth], state[:, nth])
            else:
                mixer = _attention(c, own, self.kv, nth) if letter == "*" else (_mlp if letter == "-" else _moe)(c, own)
            self._layers.append((weights.get(f"layers.{index}.norm.weight", c.width), mixer))
        self._norm = weights.get("norm_f.weight", c.width)

    def __call__(self, x: Tensor, span: Span) -> Tensor:
        residual = None
        for norm, (mix, fp8) in self._layers:
            normed, residual = rms_norm(x, norm, self._eps, residual, fp8)
            x = mix(normed, span)
        return rms_norm(x, self._norm, self._eps, residual)[0]


def _mamba(c: NemotronConfig, weights: Weights, tails: Tensor, state: Tensor) -> Mixer:
    before = fused_linear(weights, c.width, False, in_proj=c.inner + c.channels + c.mamba_heads)
    after = fused_linear(weights, c.inner, False, out_proj=c.width)
    exact = MambaWeights(
        weights.exact("conv1d.weight", c.channels, 1, c.taps)[:, 0].T.contiguous(),
        weights.exact("conv1d.bias", c.channels),
        -weights.exact("A_log", c.mamba_heads).exp(),
        weights.exact("dt_bias", c.mamba_heads),
        weights.exact("D", c.mamba_heads),
        weights.exact("norm.weight", c.inner),
        c.groups,
        c.eps,
    )

    def mix(x: Operand, span: Span) -> Tensor:
        layout = span.layout
        rows = Rows(span.slots, layout.starts, span.positions, None if layout.bounded else layout.queries)
        return after(mamba(before(x), exact, tails, state, rows))

    return mix, before.fp8


def _attention(c: NemotronConfig, weights: Weights, kv: PagedKV, nth: int) -> Mixer:
    """An attention mixer, with no encoding of position."""
    queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim
    qkv = fused_linear(weights, c.width, False, q_proj=queries, k_proj=keys, v_proj=keys)
    out = fused_linear(weights, queries, False, o_proj=c.width)

    def mix(x: Operand, span: Span) -> Tensor:
        pages = kv.layers[nth]
        return out(paged_attention(rope_write(qkv(x), span.cells, pages), pages, span.layout).flatten(1))

    return mix, qkv.fp8


def _mlp(c: NemotronConfig, weights: Weights) -> Mixer:
    up = fused_linear(weights, c.width, False, up_proj=c.mlp_width)
    down = fused_linear(weights, c.mlp_width, False, down_proj=c.width)
    between = activate_to_fp8 if down.fp8 else activate
    return lambda x, _: down(between(up(x), _ACTIVATIONS[c.activation])), up.fp8


def _moe(c: NemotronConfig, weights: Weights) -> Mixer:
    """A mixture of experts.

    Every expert runs, and those not chosen are weighed at zero. Shapes are static, and the cost is in reading the
    weights, which a batch of a few rows would do for nearly every expert anyway.
    """
    widths = {f"experts.{index}": c.expert_width for index in range(c.experts)} | {"shared_experts": c.shared_width}
    up = fused_linear(weights, c.width, False, **{f"{name}.up_proj": width for name, width in widths.items()})
    downs = [weights.get(f"{name}.down_proj.weight", c.width, width) for name, width in widths.items()]
    down = weights.layer_linear(torch.cat(downs, 1))
    router = weights.exact("gate.weight", c.experts, c.width)
    nudge = weights.exact("gate.e_score_correction_bias", c.experts)

    def mix(x: Operand, _: Span) -> Tensor:
        assert isinstance(x, Tensor)
        shares = route(x, router, nudge, c.chosen_experts, c.expert_scale), c.expert_width
        return down(activate(up(x), _ACTIVATIONS[c.activation], shares=shares))

    return mix, False

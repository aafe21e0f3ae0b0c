"""Mimi's two published files: the one beside Moshi, whose names we use, and the one in transformers' layout."""

import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from antiphon.model_defs.codecs.mimi.config import FILE, HEAD_DIM, RATE, ROPE_BASE, STRIDES, Config
from antiphon.model_defs.loading.checkpoint import Checkpoint, reading, require
from antiphon.model_defs.loading.weights import Loaders, checkpoint_loaders, safetensors_loaders

Layout = Callable[[Checkpoint], Loaders]

# From transformers' names, in this order.
_RENAMES = (
    (r"^decoder\.layers\.(2|5|8|11)\.conv\.", r"decoder.model.\1.convtr.convtr."),
    (r"^(encoder|decoder)\.layers\.(.+)\.conv\.", r"\1.model.\2.conv.conv."),
    (r"^downsample\.conv\.", "downsample.conv.conv.conv."),
    (r"^upsample\.conv\.", "upsample.convtr.convtr.convtr."),
    (r"_transformer\.layers\.", "_transformer.transformer.layers."),
    (r"\.input_layernorm\.", ".norm1."),
    (r"\.post_attention_layernorm\.", ".norm2."),
    (r"\.self_attn_layer_scale\.", ".layer_scale_1."),
    (r"\.mlp_layer_scale\.", ".layer_scale_2."),
    (r"\.mlp\.fc([12])\.", r".linear\1."),
    (r"\.o_proj\.", ".out_proj."),
    (r"\.semantic_residual_vector_quantizer\.", ".rvq_first."),
    (r"\.acoustic_residual_vector_quantizer\.", ".rvq_rest."),
    (r"\.layers\.(\d+)\.codebook\.", r".vq.layers.\1._codebook."),
    (r"\.embed_sum$", ".embedding_sum"),
    (r"\.initialized$", "._initialized"),
)


def moshi_layout(checkpoint: Checkpoint) -> Loaders:
    return safetensors_loaders(checkpoint.file(FILE))


def either_layout(checkpoint: Checkpoint) -> Loaders:
    """Opens the tensors: in transformers' layout if the config says that it is Mimi alone, or else in Moshi's."""
    config = checkpoint.json("config.json") if checkpoint.find("config.json") else {}
    if config.get("model_type") != "mimi":
        return moshi_layout(checkpoint)
    # No tensor shows these.
    require("codec", config, sampling_rate=RATE, upsampling_ratios=list(reversed(STRIDES)), hidden_act="gelu")
    require("codec", config, use_causal_conv=True, pad_mode="constant", trim_right_ratio=1)
    require("codec", config, head_dim=HEAD_DIM, sliding_window=Config.window, rope_theta=ROPE_BASE)
    require("codec", config.get("rope_parameters") or {}, rope_type="default", rope_theta=ROPE_BASE)
    loaders = {_renamed(name): load for name, load in checkpoint_loaders(checkpoint).items()}
    with reading(checkpoint.source):
        for attention in [name.removesuffix("q_proj.weight") for name in loaders if name.endswith(".q_proj.weight")]:
            parts = [loaders.pop(f"{attention}{part}_proj.weight") for part in "qkv"]
            loaders[f"{attention}in_proj_weight"] = partial(_joined, *parts)
    return loaders


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _joined(q: Callable[[], Tensor], k: Callable[[], Tensor], v: Callable[[], Tensor]) -> Tensor:
    """Joins the projections, reordering rows: transformers rotates a head's halves, and we its adjacent pairs."""
    paired = [load().unflatten(0, (-1, 2, HEAD_DIM // 2)).transpose(1, 2).flatten(0, 2) for load in (q, k)]
    return torch.cat([*paired, v()])

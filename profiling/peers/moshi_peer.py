"""The moshi package, as an oracle and as a peer."""

import os
from types import ModuleType
from typing import Any, NamedTuple

import torch

from antiphon.model_defs.codecs.mimi.config import CODEBOOKS, Config
from antiphon.profiling.peers.references import reference


class Moshi(NamedTuple):
    loaders: ModuleType
    lm: ModuleType


def moshi() -> Moshi:
    os.environ.setdefault("NO_TORCH_COMPILE", "1")  # read at its import. Compiling needs a C++ toolchain, and minutes
    return Moshi(reference("moshi.models.loaders"), reference("moshi.models.lm"))


def build_mimi(config: Config, stored_codebooks: int = 32) -> Any:
    """Builds its MimiModel at these sizes, on the CPU, with 8 codebooks in use. They are all zero until filled."""
    loaders = moshi().loaders
    real, width = loaders._mimi_config, config.width
    sizes = {
        "seanet": {"dimension": width, "n_filters": config.filters},
        "quantizer": {
            "dimension": config.code_width,
            "n_q": stored_codebooks,
            "bins": config.size,
            "input_dimension": width,
            "output_dimension": width,
        },
        "transformer": {
            "d_model": width,
            "num_heads": config.heads,
            "num_layers": config.layers,
            "dim_feedforward": config.hidden,
            "input_dimension": width,
            "output_dimensions": [width],
        },
    }
    changed = real | {part: real[part] | values for part, values in sizes.items()}
    return loaders.get_mimi(None, changed, num_codebooks=CODEBOOKS).requires_grad_(False)


def randomise_mimi(model: Any, seed: int = 0) -> None:
    """Randomises every tensor, such that each layer counts, codes follow the audio, and the output is about as loud."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("_initialized"):
            tensor.fill_(1)
        elif name.endswith("cluster_usage"):
            tensor.copy_((noise * 0.1).exp() * 2)
        elif name.endswith("embedding_sum"):
            tensor.copy_(noise * 0.5)
        elif name.endswith("scale"):
            tensor.copy_(noise * 0.05 + 0.3)
        elif tensor.dim() == 1:
            tensor.copy_(noise * 0.1 + name.endswith("weight") if ".norm" in name else noise * 0.02)
        else:
            gain = {"encoder.model.0": 4.0, "decoder.model.14": 1.5}.get(name.split(".conv")[0], 1.0)
            tensor.copy_(noise * gain * tensor[0].numel() ** -0.5)

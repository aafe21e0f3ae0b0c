"""NVIDIA's own decoders for the codecs of EasyMagpie and VoiceChat, as oracles for tests and peers for benchmarks."""

from collections.abc import Callable
from dataclasses import asdict
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from antiphon.model_defs.easymagpie import codec as magpie
from antiphon.model_defs.voicechat import codec as voicechat
from antiphon.profiling.peers.references import reference

Decoder = Callable[[Tensor], Tensor]  # codes [B, T, codebooks] to samples [B, N]

VOICECHAT = "vllm_omni.model_executor.models.nemotron_voicechat.nemo_vendored.ear_tts_vae_codec"
_UNNEEDED = (
    "nemo.collections.asr.modules",
    "nemo.collections.audio.parts.utils.transforms",
    "nemo.core.neural_types.elements",
    "nemo.core.neural_types.neural_type",
    "nemo.utils",
)


class _Unused:
    """Stands in for a module that is imported and never needed, and for anything taken from it."""

    def __getattr__(self, name: str) -> "_Unused":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **named: object) -> "_Unused":
        return self


def _nemo_codecs() -> ModuleType:
    """Imports NeMo's codecs without its core, a training stack of which they need only two names."""
    stand_ins: dict[str, object] = {name: _Unused() for name in _UNNEEDED}
    stand_ins["nemo.core.classes.module"] = SimpleNamespace(NeuralModule=nn.Module)
    stand_ins["nemo.core.classes.common"] = SimpleNamespace(typecheck=lambda **_: lambda method: method)
    stand_ins["transformers"] = _Unused()
    reference("nemo.collections.common.parts.utils")
    return reference("nemo.collections.tts.modules.audio_codec_modules", stand_ins)


def build_magpie(c: magpie.CodecConfig) -> Any:
    """Builds NeMo's decoder with weight norm, as it is trained."""
    sizes = {name.replace("upsample", "up_sample"): size for name, size in asdict(c).items()}
    sizes["input_dim"] = sizes.pop("num_codebooks") * len(sizes.pop("num_levels_per_group"))
    sizes["n_hidden_layers"] = sizes.pop("num_hidden_layers")
    sizes["resblock_up_sample_kernel_size"] = sizes.pop("resblock_kernel_size")
    del sizes["output_sample_rate"]
    return _nemo_codecs().ResNetDecoder(**sizes, activation="half_snake", is_causal=True).eval()


def fold_weight_norm(decoder: nn.Module) -> None:
    for module in list(decoder.modules()):
        if nn.utils.parametrize.is_parametrized(module):
            nn.utils.parametrize.remove_parametrizations(module, "weight")


def magpie_decoder(c: magpie.CodecConfig, decoder: nn.Module) -> Decoder:
    """Wraps NeMo's decoder, which keeps no state: each call starts from silence."""
    quantiser = _nemo_codecs().GroupFiniteScalarQuantizer(c.num_codebooks, list(c.num_levels_per_group))
    quantiser.to(next(decoder.parameters()).device)

    @torch.no_grad()
    def decode(codes: Tensor) -> Tensor:
        lengths = codes.new_full((len(codes),), codes.shape[1])
        latent = quantiser.decode(indices=codes.permute(2, 0, 1), input_len=lengths)
        samples: Tensor = decoder(inputs=latent, input_len=lengths)[0]
        return samples

    return decode


def build_voicechat(c: voicechat.CodecConfig) -> Any:
    sizes = SimpleNamespace(
        num_quantizers=c.codebooks,
        codebook_size=c.codebook_size,
        latent_size=c.latent,
        base_hidden_size=1,
        channel_mult=c.widths[::-1],
        rates=c.strides[::-1],
        num_blocks=c.blocks,
        kernel_size=c.taps,
        groups=1,
        n_fft=c.fft_size,
        hop_length=c.fft_hop,
    )
    return reference(VOICECHAT).RVQVAEModel(sizes).eval()


def voicechat_decoder(codec: Any) -> Decoder:
    """Wraps NVIDIA's decoder. Each call goes on from the one before it, through its cache."""
    cache = reference(VOICECHAT).CausalConv1dCache()
    return lambda codes: codec.decode(codes, cache=cache)[0][:, 0]

"""The sizes of a checkpoint's parts."""

from dataclasses import dataclass, replace
from typing import Any, Self

from antiphon.kernels.duplex_policy import UNIT_TOKENS
from antiphon.model_defs.loading.checkpoint import require
from antiphon.model_defs.networks.llama import LlamaConfig
from antiphon.model_defs.networks.whisper import WhisperConfig
from antiphon.scheduler.errors import Unsupported, WeightsError

SPOKEN_UNIT_TOKENS = 6  # in a typical second of speech: speak, four words and a terminator

_KNOWN = {"version": "4.5", "audio_pool_step": 5, "audio_chunk_length": 1}
_KNOWN_OF_TALKER = {
    "attention_type": "full_attention",
    "audio_tokenizer_type": "s3tokenizer",
    "backbone_model": "llama",
    "condition_type": "hidden_text_merge",
    "normalize_projected_hidden": True,
    "num_vq": 1,
    "projector_type": "mlp",
}


@dataclass(frozen=True)
class VisionConfig:
    """The sizes of the SigLIP tower and its resampler."""

    width: int
    mlp_width: int
    layers: int
    heads: int
    patch: int  # pixels on a side
    grid: int  # rows on a side of the table of positions
    side: int  # a picture is resized to about the area of a square with this side
    queries: int  # embeddings for a picture
    eps: float = 1e-6

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> Self:
        tower = config["vision_config"]
        require("vision tower", tower, hidden_act="gelu_pytorch_tanh", num_channels=3)
        return cls(
            width=tower["hidden_size"],
            mlp_width=tower["intermediate_size"],
            layers=tower["num_hidden_layers"] - config.get("drop_vision_last_layer", True),
            heads=tower["num_attention_heads"],
            patch=tower["patch_size"],
            grid=tower["image_size"] // tower["patch_size"],
            side=config["slice_config"]["scale_resolution"],
            queries=config["query_num"],
            eps=tower["layer_norm_eps"],
        )


@dataclass(frozen=True)
class Config:
    ear: WhisperConfig
    thinker: LlamaConfig
    talker: LlamaConfig  # its last token is EOS
    talker_texts: int  # rows of its table for the thinker's tokens
    audio_bos: int  # a row of that table, which has nothing to do with the token of that number
    vision: VisionConfig | None  # None if the checkpoint has none
    # Caps, which no checkpoint holds.
    drain_codes: int = 103  # in the unit that ends a turn
    reply_tokens: int | None = None
    unit_tokens: int = UNIT_TOKENS

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> Self:
        if config["model_type"] != "minicpmo":
            raise WeightsError(f"the checkpoint holds a {config['model_type']} model, not MiniCPM-o")
        talker = config["tts_config"]
        for given, known in ((config, _KNOWN), (talker, _KNOWN_OF_TALKER)):
            for key, value in known.items():
                if key in given and given[key] != value and str(given[key]) != value:
                    raise Unsupported(f"the checkpoint's {key} is {given[key]!r}, and only {value!r} is supported")
        as_llama = {"model_type": "llama", "vocab_size": talker["num_audio_tokens"]}
        return cls(
            WhisperConfig.from_json(config["audio_config"]),
            LlamaConfig.from_json(config | {"model_type": "qwen3"}),
            LlamaConfig.from_json({"rms_norm_eps": 1e-6} | talker | as_llama),
            talker["num_text_tokens"],
            talker["audio_bos_token_id"],
            VisionConfig.from_json(config) if "vision_config" in config and config.get("init_vision", True) else None,
        )


RELEASED = Config(
    WhisperConfig(51_865, 1024, heads=16, encoder_layers=24, decoder_layers=24, mlp_width=4096),
    LlamaConfig(151_748, 4096, 12_288, 36, 32, 8, 128, positions=40_960, eps=1e-6, rope_theta=1e6, head_norms=True),
    LlamaConfig(6562, 768, 3072, layers=20, heads=12, kv_heads=12, head_dim=64, positions=4096, eps=1e-6),
    talker_texts=152_064,
    audio_bos=151_687,
    vision=VisionConfig(1152, 4304, layers=27, heads=16, patch=14, grid=70, side=448, queries=64),
)
# Noise never chooses to stop, so caps give its units and its answers the lengths that speech has.
RANDOM = replace(RELEASED, unit_tokens=SPOKEN_UNIT_TOKENS, reply_tokens=8 * (SPOKEN_UNIT_TOKENS - 1))
TINY = Config(
    WhisperConfig(0, 32, heads=2, encoder_layers=2, decoder_layers=0, mlp_width=48),
    LlamaConfig(272, 64, 96, layers=2, heads=4, kv_heads=2, head_dim=16, positions=1024, head_norms=True),
    LlamaConfig(6562, 32, 48, layers=2, heads=2, kv_heads=2, head_dim=16, positions=112),
    talker_texts=273,
    audio_bos=272,
    vision=VisionConfig(16, 24, layers=1, heads=2, patch=4, grid=10, side=24, queries=6),
    drain_codes=33,
    reply_tokens=24,
)

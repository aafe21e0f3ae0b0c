"""The sizes and special ids of a converted checkpoint."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from antiphon.model_defs.networks.nemotron import NemotronConfig
from antiphon.scheduler.errors import Unsupported

SPECIAL_CODES = 8  # after each codebook's own: BOS, EOS, and six that are never drawn


class Phonemes(NamedTuple):
    stack: int  # ids in a step. With 0, there is no such channel
    size: int
    bos: int
    eos: int
    unknown: int
    confidence: float = 0.0  # below this, a prediction becomes `unknown`


@dataclass(frozen=True)
class Config:
    backbone: NemotronConfig
    texts: int
    text_eos: int
    phonemes: Phonemes
    local_width: int
    local_layers: int
    local_heads: int
    code_width: int  # of the codes' embeddings
    codebooks: int = 8
    stack: int = 2  # frames in a row
    codes: int = 1024
    audio_bos: int = 1024
    audio_eos: int = 1025
    phoneme_delay: int = 3
    speech_delay: int = 5
    tasks: int = 0
    steps_per_token: int = 12  # the cap, about three times the pace of slow speech

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> Self:
        """Reads a config.json, with the defaults of NVIDIA's server."""

        def get(key: str, default: Any) -> Any:
            return default if config.get(key) is None else config[key]

        backbone, size, codes = (
            NemotronConfig.from_json(config),
            get("phoneme_vocab_size", 2051),
            get("codebook_size", 1024),
        )
        if get("embedding_dim", backbone.width) != backbone.width:
            raise Unsupported("the checkpoint's embedding_dim must equal its hidden_size")
        ids = (get(f"phoneme_{name}_id", size - back) for name, back in (("bos", 3), ("eos", 2), ("unk", 1)))
        bos, eos, unknown = ids
        stack = get("phoneme_stacking_factor", 1) if size else 0
        return cls(
            backbone,
            config["text_vocab_size"],
            get("text_eos_id", config["text_vocab_size"] - 2),
            Phonemes(stack, size, bos, eos, unknown, get("phoneme_confidence_unk_threshold", 0.0)),
            get("local_transformer_hidden_dim", 1536),
            get("local_transformer_n_layers", 3),
            get("local_transformer_n_heads", 12),
            get("audio_embedding_dim", 1536),
            get("num_audio_codebooks", 8),
            get("frame_stacking_factor", 2),
            codes,
            get("forced_audio_bos_id", codes),
            get("forced_audio_eos_id", codes + 1),
            get("streaming_phonemes_delay", 0),
            get("streaming_speech_delay", 0),
            get("num_task_embeddings", 0),
        )

    @property
    def columns(self) -> int:
        """The number of codes in a row."""
        return self.codebooks * self.stack


_PHONEMES = Phonemes(1, 2051, 2048, 2049, 2050)
# No config of the served model is public. This is NVIDIA's training example, with the experts that a report gives.
LIKELY = Config(
    NemotronConfig("MEMEM*" * 8, 1536, 64, 24, 128, 8, 12, 4, 128, "silu", 0, 24, 4, 768, 2048, 2.5),
    texts=131_075,
    text_eos=131_073,
    phonemes=_PHONEMES,
    local_width=1536,
    local_layers=3,
    local_heads=12,
    code_width=1536,
)
TINY = Config(
    NemotronConfig("ME*", 32, 4, 8, 16, 2, 2, 1, 16, "silu", 0, 4, 2, 16, 24, 2.5),
    texts=258,
    text_eos=257,
    phonemes=_PHONEMES,
    local_width=32,
    local_layers=1,
    local_heads=2,
    code_width=32,
    codebooks=2,
    steps_per_token=1,
)

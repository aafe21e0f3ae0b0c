"""One text token to one frame of codes, given the frame before it."""

import torch
from tokenizers import Tokenizer
from torch import Tensor

from antiphon.kernels import rms_norm
from antiphon.kernels.codebook import codebook_sum
from antiphon.kernels.linear import Linear
from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.loading.weights import Weights
from antiphon.model_defs.voicechat.config import EOS, PAD, TalkerConfig
from antiphon.model_defs.voicechat.gemma import EPS, Backbone, gain
from antiphon.model_defs.voicechat.mixture import Mixture
from antiphon.model_defs.voicechat.subwords import Subwords

PROMPT_ROWS = 37
UNUSED: tuple[str, ...] = (
    "tts_model._control_codes",  # the code search cannot give one
    "tts_model.tts_model.audio_prompt_projection_W",  # makes a voice from a recording
    "tts_model.tts_model.embed_subword.*.pad_tensor",
)

_AUDIO_DIVISOR = 31  # NeMo's, whatever the number of codebooks


class Talker:
    def __init__(
        self, c: TalkerConfig, weights: Weights, tokenizer: Tokenizer, setup: Setup, context_tokens: int
    ) -> None:
        """The pages hold `context_tokens` frames after the prompt."""
        own, width, memory = weights / "tts_model", c.backbone.width, setup.memory
        self._vectors = own.exact("rvq_embs", c.codebooks, c.codebook_size, c.latent)
        self._embed = Linear(own.exact("embed_code.weight", width, c.latent))
        self._subwords = Subwords(c, own / "embed_subword", tokenizer)
        self._fuse = _Fusion(c, own)
        self._backbone = Backbone(c, own / "backbone", memory, PROMPT_ROWS + context_tokens, 2 if c.guidance else 1)
        self._mixture = Mixture(c, own / "mog_head", memory, self._vectors, self._embed)
        self._codes = memory.slot_state(c.codebooks, dtype=torch.int64)
        self._silence_on_eos = c.silence_on_eos
        silence = weights.buffer("codec_silence_tokens", torch.arange(c.codebooks) % c.codebook_size)
        self._silence = codebook_sum(silence[None], self._vectors)
        self.kv = self._backbone.kv

        # The voice, then a frame of silence that opens speech. Only the last two tokens are spelt out.
        voice = weights.exact(f"audio_prompt_latents.{c.voice}", 1, PROMPT_ROWS, width)[0]
        audio = torch.cat([voice[:-1], self._embed(self._silence) + own.exact("bos_emb", width)])
        tokens = torch.tensor([PAD] * (PROMPT_ROWS - 1) + [EOS], device=weights.device)
        text = torch.cat([self._subwords.flags(tokens[:-2]), self._subwords(tokens[-2:])])
        self.prompt: Stage = _Prompt(self._backbone, self._fuse(audio, text))

    def __call__(self, slots: Tensor, tokens: Tensor, frame: Tensor) -> Tensor:
        """Draws a frame's codes, int64 [B, codebooks]. Arguments are int64 [B]; `frame` counts ticks from 0."""
        before = codebook_sum(self._codes[slots], self._vectors) * (frame[:, None] > 0)  # pad codes embed as zero
        if self._silence_on_eos:
            before = torch.where(tokens[:, None] == EOS, self._silence, before)
        x = self._fuse(self._embed(before), self._subwords(tokens))
        self.kv.lengths[slots] = frame + PROMPT_ROWS
        hidden = self._backbone(x, self.kv.append(slots, (1,) * len(slots)))
        codes = self._mixture(hidden.float(), slots, frame)
        self._codes[slots] = codes
        return codes


class _Fusion:
    """Blends audio and text, channel by channel. The gates are folded into the two projections."""

    def __init__(self, c: TalkerConfig, weights: Weights) -> None:
        own, width = weights / "gated_fusion_audio_text", c.backbone.width
        gate, scale = own.exact("gate", width).sigmoid(), own.exact("residual_scale").sigmoid()

        def projection(name: str, share: Tensor, divisor: int = 1) -> Linear:
            weight, bias = own.exact(f"{name}.weight", width, width), own.exact(f"{name}.bias", width)
            return Linear(weight * share[:, None] / divisor, bias * share)

        self._audio = projection("audio_proj", scale * gate, _AUDIO_DIVISOR)
        self._text = projection("text_proj", scale * (1 - gate))
        self._no_text = self._text(weights.exact("null_emb", width))
        self._norm = gain(own, "final_norm", width)
        self._guided, self._dtype = c.guidance > 0, weights.precision.dtype

    def __call__(self, audio: Tensor, text: Tensor) -> Tensor:
        """Blends two inputs, each float32 [N, width], into the backbone's, [N, branches, width]."""
        text = self._text(text)
        branches = torch.stack([text, self._no_text.expand_as(text)], 1) if self._guided else text[:, None]
        x = branches + self._audio(audio)[:, None]
        return rms_norm(x.flatten(0, 1), self._norm, EPS)[0].view_as(x).to(self._dtype)


class _Prompt(Stage):
    """Writes the voice to a slot's first pages, and leaves nothing else behind: other sessions can share them."""

    name = "talker.prompt"
    max_batch = 1

    def __init__(self, backbone: Backbone, rows: Tensor) -> None:
        self._backbone, self._rows = backbone, rows

    def forward(self, slots: Tensor) -> Tensor:
        kv = self._backbone.kv
        kv.lengths.index_fill_(0, slots, 0)
        self._backbone(self._rows.repeat(len(slots), 1, 1), kv.append(slots, (PROMPT_ROWS,) * len(slots)))
        kv.lengths.index_fill_(0, slots, 0)
        return slots

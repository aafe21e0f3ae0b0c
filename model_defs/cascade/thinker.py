"""The language model, as a prefill stage and a step stage over one paged cache."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from antiphon.model_defs.base.memory import Counts, PagedKV
from antiphon.model_defs.base.model import Setup
from antiphon.model_defs.base.sampler import EVERY_RULE, Sampler, token_mask
from antiphon.model_defs.base.stage import PromptStage, Stage
from antiphon.model_defs.cascade.grammar import Grammars
from antiphon.model_defs.loading.checkpoint import GENERATED, Checkpoint, reading
from antiphon.model_defs.loading.weights import Weights, checkpoint_loaders
from antiphon.model_defs.networks.llama import Llama, LlamaConfig
from antiphon.model_defs.text.chat_format import CHATML, ChatFormat, Message
from antiphon.model_defs.text.tokenizer import byte_tokenizer

SMOL = LlamaConfig(49_152, 960, 2560, layers=32, heads=15, kv_heads=5, head_dim=64, positions=8192)
TINY = LlamaConfig(258, 64, 96, layers=2, heads=4, kv_heads=2, head_dim=16, positions=512)
CONTEXT_TOKENS = 2048  # of a session, unless its instructions and tools need more
MOST_CONTEXT_TOKENS = 8192
REPLY_TOKENS = 256
TINY_REPLY_TOKENS = 24


class Thinker(PromptStage):
    """The language model. As a stage, it reads a chunk of a prompt, and chooses the token that would follow it."""

    name = "thinker.prefill"

    def __init__(self, source: str, setup: Setup) -> None:
        if source in GENERATED:
            config, loaders, stops = TINY if source == "tiny" else SMOL, None, []
            self.format = ChatFormat(byte_tokenizer(["<|im_start|>", "<|im_end|>"]), CHATML, eos="<|im_end|>")
        else:
            checkpoint = Checkpoint(source)
            with reading(source):
                stored = checkpoint.json("config.json")
                config, self.format = LlamaConfig.from_json(stored), ChatFormat.load(checkpoint)
                self.format.encode([Message("system", "a"), Message("user", "b")])  # a bad template fails here
                if checkpoint.find("generation_config.json"):
                    stored |= checkpoint.json("generation_config.json")
                loaders, stops = checkpoint_loaders(checkpoint), np.ravel(stored.get("eos_token_id", [])).tolist()
        self.stops = {token for token in (*stops, self.format.eos) if token is not None and token < config.vocabulary}
        self.vocabulary = config.vocabulary
        self.context_tokens = min(setup.limits.context_tokens or MOST_CONTEXT_TOKENS, config.positions)
        self.usual_context_tokens = min(setup.limits.context_tokens or CONTEXT_TOKENS, config.positions)
        self.reply_tokens = setup.limits.reply_tokens or (TINY_REPLY_TOKENS if source == "tiny" else REPLY_TOKENS)
        super().__init__(setup.limits.prefill_tokens, self.context_tokens)

        weights = Weights(source, loaders, setup.device, setup.precision)
        self.kv = config.cache(setup.memory, "thinker's cache", self.context_tokens, setup.precision.dtype)
        self._decoder = _Decoder(config, weights, self.kv)
        weights.finish("lm_head.weight", "*.rotary_emb.inv_freq")

        unnamed = range(self.format.tokenizer.get_vocab_size(), config.vocabulary)  # a table is often padded
        banned = token_mask(config.vocabulary, unnamed, setup.device) if unnamed else None
        self._sampler = Sampler(
            setup.memory, "thinker", token_mask(config.vocabulary, self.stops, setup.device), banned
        )
        self.step = self._sampler.step(self._decoder)
        self.constrained = _Constrained(self._decoder, self._sampler, self.kv, config.vocabulary)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.format, self.vocabulary, self.stops)

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.zeros(5, np.int64), 20, 9, np.array(EVERY_RULE, np.float32))]

    def forward(
        self, slots: Tensor, tokens: Tensor, kept: Tensor, caps: Tensor, settings: Tensor, *, counts: Counts
    ) -> tuple[Tensor, Tensor]:
        self.kv.lengths[slots] = kept
        self._sampler.begin(slots, caps, settings)
        return self._sampler.choose(slots, *self._decoder(slots, tokens, counts), self._sampler.banned)


class _Constrained(Stage):
    """A decoding step that may choose only some tokens: (a bit for each, the last token, the tokens before it)."""

    name = "thinker.call"
    graphed = True
    max_batch = 32

    def __init__(self, decoder: "_Decoder", sampler: Sampler, kv: PagedKV, vocabulary: int) -> None:
        self._decoder, self._sampler, self._kv, self._vocabulary = decoder, sampler, kv, vocabulary
        self._bits = 2 ** torch.arange(8, dtype=torch.uint8, device=kv.table.device)

    def examples(self) -> list[tuple[Any, ...]]:
        return [(np.full(-(-self._vocabulary // 32) * 4, 0b10110, np.uint8), 1, 20)]

    def forward(self, slots: Tensor, allowed: Tensor, token: Tensor, kept: Tensor) -> Tensor:
        self._kv.lengths[slots] = kept
        logits, positions = self._decoder(slots, token)
        banned = (allowed[..., None] & self._bits).flatten(1)[:, : self._vocabulary] == 0
        return self._sampler.choose(slots, logits.masked_fill_(banned, -torch.inf), positions, None)[0]


class _Decoder:
    def __init__(self, config: LlamaConfig, weights: Weights, kv: PagedKV) -> None:
        table, shape = "model.embed_tokens.weight", (config.vocabulary, config.width)
        self._embedding = weights.stored(table, *shape).to(weights.device)
        self._head = weights.linear(weights.get(table if config.tied else "lm_head.weight", *shape))
        self._llama = Llama.load(config, weights / "model", kv)
        self._dtype, self._kv = weights.precision.dtype, kv

    def __call__(self, slots: Tensor, tokens: Tensor, counts: Counts = ()) -> tuple[Tensor, Tensor]:
        """The logits and the position of each row's last token. Without `counts`, each row has one."""
        span = self._kv.append(slots, counts or (1,) * len(slots))
        hidden = self._llama(self._embedding[tokens].to(self._dtype), span)
        if len(tokens) == len(slots):
            return self._head(hidden), span.positions
        last = span.layout.starts[1:].to(torch.int64) - 1
        return self._head(hidden[last]), span.positions[last]

"""Tokenizers: a checkpoint's, one for generated weights, and one for what users write."""

import json
from collections.abc import Callable, Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from antiphon.model_defs.loading.checkpoint import Checkpoint, reading


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    with reading(path := checkpoint.file("tokenizer.json")):
        return Tokenizer.from_file(str(path))


def byte_tokenizer(specials: Sequence[str], first: bool = False) -> Tokenizer:
    """A tokenizer for generated weights: one token per byte, and the model's special tokens after them or `first`."""
    spellings = [*(specials if first else ()), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({spelling: token for token, spelling in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(specials))
    return tokenizer


def plain_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that knows no added tokens, for what users write."""
    unbounded: dict[str, object] = {"added_tokens": [], "truncation": None, "padding": None}
    return Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | unbounded))


def stream_decoder(tokenizer: Tokenizer) -> Callable[[int], str]:
    """A function that gives the text of each token of one reply. A character that spans tokens comes with its last."""
    stream = decoders.DecodeStream(skip_special_tokens=True)
    return lambda token: stream.step(tokenizer, token) or ""

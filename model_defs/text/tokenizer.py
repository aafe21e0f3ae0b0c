"""Tokenizers: a checkpoint's, one for generated weights, and one for what users write."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenizers import Encoding, Tokenizer, decoders, models, pre_tokenizers

from antiphon.model_defs.loading.checkpoint import Checkpoint, reading
from antiphon.scheduler.session import SessionCore

Result = TypeVar("Result")

LONG_CHARACTERS = 4000  # take a few milliseconds

_threads = ThreadPoolExecutor(2, "antiphon-tokenize")


def encode(tokenizer: Tokenizer, text: str) -> Encoding:
    """Encodes text, with no special tokens added. Of the library's two ways, only a batch lets go of the GIL."""
    if len(text) < LONG_CHARACTERS:
        return tokenizer.encode(text, add_special_tokens=False)
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]


async def beside_the_engine(s: SessionCore, characters: int, tokenize: Callable[[], Result]) -> Result:
    """Tokenizes for a session's coroutine: on another thread if the text is long."""
    return tokenize() if characters < LONG_CHARACTERS else await s.result(_threads.submit(tokenize))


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

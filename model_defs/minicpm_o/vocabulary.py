"""The thinker's tokens: the prompt's format, and what the policy needs to know of each token."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from tokenizers import Tokenizer

from antiphon.kernels.duplex_policy import UNIT_TOKENS, Controls, Lexicon, Trait
from antiphon.model_defs.loading.checkpoint import Checkpoint, reading
from antiphon.model_defs.text.tokenizer import byte_tokenizer, encode, load_tokenizer, plain_tokenizer
from antiphon.scheduler.errors import WeightsError

_MARKS = ("im_start", "im_end", "audio_start", "audio_end", "tts_pad", *Controls._fields)
_SPECIALS = ("<unit>", "</unit>", *(f"<|{name}|>" for name in _MARKS))
_PICTURE_MARKS = "<image>", "</image>"

# A byte-level vocabulary spells each byte as a character: itself if printable, else the next one from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTES = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_CONTINUATIONS = bytes(range(0x80, 0xC0))


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, bad: Iterable[int], size: int, device: torch.device) -> None:
        self.tokenizer = tokenizer
        self._plain = plain_tokenizer(tokenizer)
        ids = {special: tokenizer.token_to_id(special) for special in _SPECIALS}
        if lacking := [special for special, token in ids.items() if token is None or token >= size]:
            raise WeightsError(f"the tokenizer lacks {', '.join(lacking)}")
        self.unit, self.unit_end, *marks = ids.values()
        self._start, self._end, self._audio_start, self._audio_end, tts_pad, *controls = marks
        self.controls = c = Controls(*controls)

        traits = np.full(size, Trait.BANNED | Trait.CONTROL, np.uint8)  # a table is often padded
        characters = np.zeros(size, np.uint8)
        for spelling, token in tokenizer.get_vocab(with_added_tokens=False).items():
            data = spelling.translate(_BYTES).encode("latin-1", "replace")
            traits[token] = 0 if data.strip() else Trait.BLANK
            characters[token] = min(len(data.translate(None, _CONTINUATIONS)), 255)
        added = list(tokenizer.get_added_tokens_decoder())
        traits[added], characters[added] = Trait.CONTROL, 0
        traits[[*bad, tts_pad, c.chunk_eos]] |= int(Trait.BANNED)
        traits[[c.turn_eos, c.chunk_eos, c.chunk_tts_eos]] |= int(Trait.ENDING)
        self._traits = traits
        self.lexicon = Lexicon(c, torch.from_numpy(traits).to(device), torch.from_numpy(characters).to(device))

    @classmethod
    def load(cls, checkpoint: Checkpoint, size: int, device: torch.device) -> Self:
        with reading(f"tokenizer_config.json of {checkpoint.source}"):
            bad = checkpoint.json("tokenizer_config.json")["bad_token_ids"]
        with reading(f"the tokenizer of {checkpoint.source}"):
            return cls(load_tokenizer(checkpoint), bad, size, device)

    @classmethod
    def generated(cls, size: int, device: torch.device, unit_tokens: int = UNIT_TOKENS) -> Self:
        vocabulary = cls(byte_tokenizer([*_SPECIALS, *_PICTURE_MARKS]), [], size, device)
        vocabulary.lexicon = replace(vocabulary.lexicon, unit_tokens=unit_tokens)
        return vocabulary

    def picture_marks(self) -> tuple[int, int]:
        """The tokens before and after a picture's embeddings."""
        before, after = map(self.tokenizer.token_to_id, _PICTURE_MARKS)
        if before is None or after is None:
            raise WeightsError(f"the tokenizer lacks {' or '.join(_PICTURE_MARKS)}")
        return before, after

    def is_text(self, token: int) -> bool:
        return not self._traits[token] & int(Trait.CONTROL)

    def is_word(self, token: int) -> bool:
        """Whether a token is text that is more than white space."""
        return not self._traits[token] & int(Trait.CONTROL | Trait.BLANK)

    def system(self, instructions: str, voiced: bool) -> tuple[list[int], list[int]]:
        """The prompt's tokens before and after the voice's embeddings."""
        if voiced:
            opening = [self._start, *self._encode(f"system\n{instructions}\n"), self._audio_start]
            return opening, [self._audio_end, self._end]
        return [self._start, *self._encode(f"system\n{instructions}")], [self._end]

    def user(self, text: str) -> list[int]:
        """The tokens of a written turn, up to where its answer begins."""
        opening = [*self._encode("\n"), self._start]
        return [*opening, *self._encode(f"user\n{text}"), self._end, *opening, *self._encode("assistant\n")]

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = encode(self._plain, text).ids
        return tokens

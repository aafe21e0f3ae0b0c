"""The text stream's tokens."""

import codecs
from collections.abc import Callable

from antiphon.model_defs.loading.checkpoint import Checkpoint, reading

FILE = "tokenizer_spm_32k_3.model"
MARKERS = 4  # the end of padding, BOS, EOS and padding come first, and are never shown


class Pieces:
    """The text tokenizer: SentencePiece or, with no checkpoint, a token for each byte."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self._model = None
        self._spellings = [b""] * MARKERS + [bytes([byte]) for byte in range(256)]
        if checkpoint:
            from sentencepiece import SentencePieceProcessor

            with reading(path := checkpoint.file(FILE)):
                self._model = SentencePieceProcessor(model_proto=path.read_bytes())
                self._spellings[MARKERS:] = map(self._spell, range(MARKERS, self._model.get_piece_size()))

    def __len__(self) -> int:
        return len(self._spellings)

    def encode(self, text: str) -> list[int]:
        return list(self._model.encode(text)) if self._model else [MARKERS + byte for byte in text.encode()]

    def decoder(self) -> Callable[[int], str]:
        """A function from each token of one call to its text. A character that spans tokens comes with its last."""
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        return lambda token: decode(self._spellings[token]) if token < len(self) else ""

    def _spell(self, token: int) -> bytes:
        assert self._model
        piece: str = self._model.id_to_piece(token)
        return bytes([int(piece[1:-1], 16)]) if self._model.is_byte(token) else piece.replace("▁", " ").encode()

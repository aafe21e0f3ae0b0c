"""Hides what is never spoken in streamed text: SSML's tags, and a reasoning model's <think> blocks."""

import regex

MOST_TAG_CHARS = 1000  # anything longer is text

_THINK = "think|thinking"
_SSML = (
    "speak|break|prosody|emphasis|say-as|sub|phoneme|voice|audio|p|s|w|token|mark|lang|lexicon|lookup|meta|metadata"
    r"|desc|bookmark|par|seq|media|(?:amazon|mstts|google):[\w-]+"
)
_TAG = regex.compile(
    rf"""<(?P<closes>/)?(?:(?P<think>{_THINK})|{_SSML}|\?xml)(?:\s++[\w:.-]++\s*+=\s*+(?:"[^"<]*+"|'[^'<]*+'|[\w.%+-]++))*+"""
    r"\s*+(?P<empty>[/?])?>|<!--(?:[^<>-]|-(?!->))*+-->",
    regex.IGNORECASE,
)

Shown = list[tuple[str, str]]  # each character of the input, and what stands for it: itself, a space or nothing


class TagFilter:
    """Takes text a character at a time, and holds back only what may yet prove to be a tag. A tag reads as a space."""

    def __init__(self) -> None:
        self._pending = ""
        self._thinking = False

    def feed(self, char: str) -> Shown:
        if not self._pending and char != "<":
            return [(char, "" if self._thinking else char)]
        match = _TAG.fullmatch(self._pending + char, partial=True)
        if not match or len(self._pending) >= MOST_TAG_CHARS:
            return self._release(self._thinking) + self.feed(char)
        self._pending += char
        if match.partial:
            return []
        if match["think"] and not match["empty"]:
            self._thinking = not match["closes"]
        elif self._thinking:
            return self._release(hidden=True)
        return [*self._release(hidden=True)[:-1], (char, " ")]

    def flush(self) -> Shown:
        """What is held back, at the end of the text. A tag that was cut off among its attributes stays hidden."""
        return self._release(self._thinking or "=" in self._pending)

    def _release(self, hidden: bool) -> Shown:
        text, self._pending = self._pending, ""
        return [(char, "" if hidden else char) for char in text]

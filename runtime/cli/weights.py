"""The value of `--weights`."""

import re
from pathlib import Path


def parse_weights(text: str | None) -> str | dict[str, str] | None:
    """One source, or a source for each part, as in `ear=A,thinker=B`."""
    if not text or not re.match(r"\w+=", text) or Path(text).exists():
        return text
    parts = (part.partition("=") for part in text.split(",") if part.strip())
    return {name.strip(): source.strip() for name, _, source in parts}

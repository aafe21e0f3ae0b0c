"""Rules that open and close the model's turns when it fails to, from the transcript head's view of the caller.

The numbers are NVIDIA's. A rule sees a frame's tokens, and forces the text token of the next.
"""

from antiphon.model_defs.voicechat.config import BOS, EOS, PAD
from antiphon.model_defs.voicechat.thinker import FREE

PAUSE_FRAMES = 15  # without a word, after which the caller has finished
SPEECH_FRAMES = 3  # with words, which make it speech that awaits an answer; one fewer before the model's first turn
NOISE_FRAMES = 10  # without a word, after which fewer than those are forgotten
BARGE_IN_FRAMES = 4  # with words, in a row, which close the model's turn
SETTLING_FRAMES = 40  # after a turn has opened, in which no other is forced
FRAMES_PER_TOKEN = 16  # of text. A turn that lasts longer has lost its EOS
LEAST_TOKENS = 5  # before that rule applies


class TurnGuards:
    """Follows both sides of one call, frame by frame."""

    def __init__(self) -> None:
        self.speaking = False  # the model, from its BOS to its EOS
        self.quiet = 0  # frames since the caller's last word
        self._run = 0  # frames in a row with a word of the caller's
        self._unanswered = 0  # frames with one, since the model's last turn
        self._since_opened: int | None = None  # frames
        self._tokens = 0  # of text, in the model's turn

    def follow(self, text: int, worded: bool) -> None:
        """Takes a frame's text token, and whether the caller said anything in it."""
        self.quiet, self._run = (0, self._run + 1) if worded else (self.quiet + 1, 0)
        if text == BOS:
            self.speaking, self._since_opened, self._tokens = True, 0, 0
        elif self._since_opened is not None:
            self._since_opened += 1
            self._tokens += text not in (PAD, EOS)
        if self.speaking:  # only words that interrupt it await an answer
            self._unanswered = self._run if text != EOS else max(self._unanswered, self._run)
            self.speaking = text != EOS
        elif self.quiet >= NOISE_FRAMES and not self.awaited:
            self._unanswered = 0
        else:
            self._unanswered += worded

    @property
    def awaited(self) -> bool:
        """Whether the caller has spoken, and had no answer."""
        return self._unanswered >= SPEECH_FRAMES - (self._since_opened is None)

    @property
    def next_token(self) -> int:
        """The text token that the next frame must have, or FREE."""
        age = self._since_opened
        if not self.speaking:
            return (
                BOS if self.awaited and self.quiet >= PAUSE_FRAMES and (age is None or age >= SETTLING_FRAMES) else FREE
            )
        overlong = self._tokens >= LEAST_TOKENS and (age or 0) >= FRAMES_PER_TOKEN * self._tokens
        return EOS if overlong or self._run >= BARGE_IN_FRAMES else FREE

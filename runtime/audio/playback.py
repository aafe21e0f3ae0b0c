"""A model of a listener's audio player, for counting the gaps that a listener would hear."""

BUFFER_SECONDS = 0.1


class Playout:
    """A player that starts `BUFFER_SECONDS` after its first audio, and again after each time that it runs dry."""

    def __init__(self) -> None:
        self.dry_at: float | None = None  # when it runs out of audio; None between responses

    def ran_dry(self, now: float) -> bool:
        return self.dry_at is not None and now > self.dry_at

    def add(self, now: float, seconds: float) -> None:
        self.dry_at = (now + BUFFER_SECONDS if self.dry_at is None or self.ran_dry(now) else self.dry_at) + seconds

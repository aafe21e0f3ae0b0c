"""Every error that antiphon raises on purpose."""


class AntiphonError(Exception):
    """Base of all typed errors. The message names the cause."""


class InvalidInput(AntiphonError, ValueError):
    """Audio, text, a file or a setting's value cannot be used. Nothing of it was taken."""


class Unsupported(AntiphonError, ValueError):
    """The model or the machine does not offer the named setting or kind of input."""


class WeightsError(AntiphonError):
    """A checkpoint cannot be found, read or matched to the model."""


class AtCapacity(AntiphonError):
    """The runtime has no slot, pages or place among its live sessions for one more."""


class QueueFull(AntiphonError):
    """The piece does not fit in the input queue. None of it was taken, and the session goes on."""


class Closed(AntiphonError):
    """Input came after the sentinel, or the session or runtime has ended."""


class FellBehind(AntiphonError):
    """A live session's input waited too long to be consumed."""


class ContextFull(AntiphonError):
    """The session needs more context than it reserved."""


class ModelError(AntiphonError):
    """A model's logic or one of its stages raised. The original is `__cause__`."""

"""The conversation as the client sees it: a list of items."""

from antiphon.api.checks import check_text
from antiphon.server.engine.interface import ModelInfo
from antiphon.server.protocols.outbox import Json, Outbox
from antiphon.server.protocols.tools import warn_once
from antiphon.server.transport.json_fields import JsonFields, as_json

KEPT_ITEMS = 256
KEPT_BYTES = 2**20  # of the items that the client has written, as JSON


class Items:
    """The latest items, in the conversation's order. Each has a key, by which the model knows it."""

    def __init__(self, outbox: Outbox) -> None:
        self.known: dict[str, Json] = {}
        self._outbox = outbox
        self._order: list[str] = []
        self._keys: dict[str, str] = {}
        self._sizes: dict[str, int] = {}

    @property
    def last(self) -> str | None:
        return self._order[-1] if self._order else None

    @property
    def held_bytes(self) -> int:
        return sum(self._sizes.values())

    def key(self, item_id: str) -> str:
        return self._keys.get(item_id, f"item {item_id}")

    def place(self, after: str | None) -> str | None:
        """`AddItem.after` for a client's `previous_item_id`. An id that is not known means the end."""
        return "" if after == "root" else self.key(after) if after in self.known and after != self.last else None

    def add(self, item: Json, after: str | None = None, key: str | None = None) -> None:
        """Adds an item, and announces it."""
        item_id, order = item["id"], self._order
        order.insert(0 if after == "root" else order.index(after) + 1 if after in order else len(order), item_id)
        self.known[item_id], self._keys[item_id] = item, key or self.key(item_id)
        self._announce("added", item)
        self._sizes[item_id] = len(as_json(item))
        while len(self.known) > KEPT_ITEMS or (self.held_bytes > KEPT_BYTES and len(self.known) > 1):
            self.forget(next(iter(self.known)))

    def finish(self, item: Json) -> None:
        self._announce("done", item)

    def forget(self, item_id: str) -> None:
        if self.known.pop(item_id, None):
            self._order.remove(item_id)
            del self._keys[item_id], self._sizes[item_id]

    def _announce(self, what: str, item: Json) -> None:
        index = self._order.index(item["id"]) if item["id"] in self.known else 0
        self._outbox.emit(
            f"conversation.item.{what}", previous_item_id=self._order[index - 1] if index else None, item=item
        )


def new_item(item_id: str, kind: str = "message", status: str = "completed", **fields: object) -> Json:
    return {"id": item_id, "object": "realtime.item", "type": kind, "status": status, **fields}


def message_text(item: JsonFields, most_characters: int) -> str:
    """The words of a message's parts: their text, or the transcript of a part whose audio is left out."""
    words = []
    for part in item.objects("content"):
        transcript = None if part.values.get("audio") else part.text("transcript", most_characters)
        words.append(part.text("text", most_characters) or transcript or "")
    check_text("text", text := " ".join(filter(None, words)), most_characters)
    return text


def message_pictures(item: JsonFields, model: ModelInfo) -> list[bytes]:
    """The files of a message's `input_image` parts. A model that cannot see gets none: an error ends Pipecat's call."""
    parts = [part for part in item.objects("content") if "image" in (part.text("type") or "")]
    if parts and not model.picture_format:
        warn_once(f"a client has sent a picture, which {model.name} cannot see: its calls go on without them")
        return []
    return [part.required("image_url", part.file("image_url")) for part in parts]

"""The conversation as the client sees it: a list of items."""

from antiphon.api.checks import check_text
from antiphon.server.protocols.realtime.outbox import Json, Outbox
from antiphon.server.transport.json_fields import JsonFields, inline_file

KEPT_ITEMS = 256


class Items:
    """The latest items, in the conversation's order. Each has a key, by which the model knows it."""

    def __init__(self, outbox: Outbox) -> None:
        self.known: dict[str, Json] = {}
        self._outbox = outbox
        self._order: list[str] = []
        self._keys: dict[str, str] = {}

    @property
    def last(self) -> str | None:
        return self._order[-1] if self._order else None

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
        if len(self.known) > KEPT_ITEMS:
            self.forget(next(iter(self.known)))

    def finish(self, item: Json) -> None:
        self._announce("done", item)

    def forget(self, item_id: str) -> None:
        if self.known.pop(item_id, None):
            self._order.remove(item_id)
            del self._keys[item_id]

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
        words.append(part.text("text") or (not part.values.get("audio") and part.text("transcript")) or "")
    check_text("text", text := " ".join(filter(None, words)), most_characters)
    return text


def message_pictures(item: JsonFields) -> list[bytes]:
    """The files of a message's `input_image` parts."""
    parts = [part for part in item.objects("content") if "image" in (part.text("type") or "")]
    return [inline_file(part.path("image_url"), part.required("image_url", part.text("image_url"))) for part in parts]

"""The conversation as the client sees it: a list of items."""

from antiphon.api.checks import check_text
from antiphon.server.protocols.realtime.outbox import Json, Outbox
from antiphon.server.transport.json_fields import JsonFields, inline_file

KEPT_ITEMS = 256


class Items:
    def __init__(self, outbox: Outbox) -> None:
        self.known: dict[str, Json] = {}  # in order of arrival
        self._outbox = outbox
        self._previous: dict[str, str | None] = {}

    @property
    def last(self) -> str | None:
        return next(reversed(self.known), None)

    def add(self, item: Json, after: str | None = None) -> None:
        """Adds an item and announces it. `after` is only echoed: the model hears items in their order of arrival."""
        self._previous[item["id"]] = self.last if after is None else None if after == "root" else after
        self.known[item["id"]] = item
        if len(self.known) > KEPT_ITEMS:
            self.forget(next(iter(self.known)))
        self._outbox.emit("conversation.item.added", previous_item_id=self._previous[item["id"]], item=item)

    def finish(self, item: Json) -> None:
        self._outbox.emit("conversation.item.done", previous_item_id=self._previous.get(item["id"]), item=item)

    def forget(self, item_id: str) -> None:
        self.known.pop(item_id, None)
        self._previous.pop(item_id, None)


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

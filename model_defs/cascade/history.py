"""One session's conversation as a list of items, from which each prompt is made anew."""

from collections.abc import Iterable
from dataclasses import dataclass

from antiphon.model_defs.base.notes import AddItem
from antiphon.model_defs.text.captions import Captions
from antiphon.model_defs.text.chat_format import Call, Message
from antiphon.scheduler.inputs import Request
from antiphon.scheduler.session import SessionCore

ITEM_CHARACTERS = 64  # what an item counts for beyond its text, so that empty ones are bounded too
KEPT_ITEMS = 4  # the latest, whatever their length
NO_RESULT = "There is no result yet."  # chat APIs refuse a call that has none


@dataclass(eq=False)
class Item:
    """A message, a call of a tool, or its result. The fields are those of `AddItem`."""

    key: str
    role: str
    text: str
    call_id: str = ""
    name: str = ""
    continues: bool = False  # a user's speech that interrupted the answer to the speech before it
    request: Request | None = None  # that the model's own reply answers
    captions: Captions | None = None  # of that reply, if it was spoken

    @classmethod
    def of(cls, note: AddItem) -> "Item":
        return cls(note.key, note.role, note.text, note.call_id, note.name)


class History:
    """The items in their order. Beyond `most_characters` the oldest go, so that making a prompt stays quick."""

    def __init__(self, s: SessionCore, most_characters: int, items: Iterable[Item] = ()) -> None:
        self.items = list(items)
        self._s, self._most = s, most_characters

    def copy(self, keep: bool = True) -> "History":
        """Another history with the same bounds, and if `keep`, the same items."""
        return History(self._s, self._most, self.items if keep else ())

    def add(self, item: Item, after: str | None = None) -> None:
        """Puts an item after the one with that key, or first for "". With no such item, it goes last."""
        item.text = item.text if item.role == "call" else item.text[-self._most :]
        keys = ["", *(each.key for each in self.items)]
        self.items.insert(keys.index(after) if after in keys else len(self.items), item)
        self._trim([each for each in self.items if each.role == "system"][:-1], system=True)
        asked = next((each for each in reversed(self.items) if each.role == "user"), None)
        old = [each for each in self.items[:-KEPT_ITEMS] if each.role != "system" and each is not asked]
        self._trim(old, system=False)

    def delete(self, key: str) -> None:
        """Removes an item. A reply leaves a gap, so that the user's turns on its two sides stay apart."""
        kept = (
            item if item.key != key else item.role == "assistant" and Item("gap", item.role, "") for item in self.items
        )
        self.items = [item for item in kept if item]

    def forget(self, messages: int) -> None:
        """Removes the items of the first `messages` messages, as they no longer fit the context."""
        if first := [item for _, item in self._messages()[messages : messages + 1] if messages]:
            start = self.items.index(first[0])
            self.items = [item for item in self.items[:start] if item.role == "system"] + self.items[start:]

    @property
    def instructions(self) -> str:
        """The system messages, which join the session's instructions wherever they stand."""
        return "\n\n".join(item.text for item in self.items if item.role == "system")

    def messages(self) -> list[Message]:
        """The other items, as a chat. A reply has only the words that were heard, and a result follows its call."""
        return [message for message, _ in self._messages()]

    def _trim(self, old: list[Item], system: bool) -> None:
        """Removes the first of `old` until the items of that kind are within bounds, and a reply to what has gone."""
        sizes = (ITEM_CHARACTERS + len(item.text) for item in self.items if (item.role == "system") == system)
        excess = sum(sizes) - 2 * self._most
        for number, item in enumerate(old):
            if excess <= 0 and not (number and item.role == "assistant"):
                return
            excess -= ITEM_CHARACTERS + len(item.text)
            self.items.remove(item)

    def _messages(self) -> list[tuple[Message, Item]]:
        """Each message, with its first item."""
        results = {item.call_id: item.text for item in self.items if item.role == "tool"}
        chat: list[tuple[Message, Item]] = []
        apart = False  # a reply, though none of it was heard, lies between the last message and this item
        for item in self.items:
            last = chat[-1][0] if chat else Message("", "")
            if item.role == "user" and last.role == "user" and (item.continues or not apart):
                chat[-1] = last._replace(content=f"{last.content} {item.text}".strip()), chat[-1][1]
            elif item.role == "call":
                first = chat.pop()[1] if last.role == "assistant" and not apart else item
                said = last if first is not item else Message("assistant", "")
                chat.append((said._replace(calls=(*said.calls, Call(item.call_id, item.name, item.text))), first))
            elif item.role in ("user", "assistant") and (text := self._heard(item)):
                chat.append((Message(item.role, text), item))
            else:
                apart |= item.role != "system"
                continue
            apart = False
        return [
            (each, first)
            for message, first in chat
            for each in (message, *(Message("tool", results.get(c.id, NO_RESULT), call_id=c.id) for c in message.calls))
        ]

    def _heard(self, item: Item) -> str:
        request = item.request
        if not request or not (request.cancelled or request.truncated_seconds < request.sent_seconds):
            return item.text.strip()
        if item.captions:
            return item.captions.until(self._s.heard_seconds(request)).strip()
        return item.text[: request.sent_characters].strip()

"""A run's exhibits, which are what it shows besides numbers: images, text, tables and confusion matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Literal

from pydantic import BaseModel, Field, JsonValue, NonNegativeInt, StringConstraints, TypeAdapter

from dtrain.link.messages import MAX_CLASSES, MAX_ROWS, MAX_TEXT, Message
from dtrain.link.view import pop_after_step

KINDS = ("image", "text", "table", "confusion")
MAX_NAMES = 12
MAX_STEPS = 200  # for each name
MAX_BYTES = 32_000_000  # over all names


class Picture(BaseModel):
    """A PNG in base64, as an image or in a table's cell."""

    png: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9+/]*=*$")]


class ImageMessage(Picture):
    """An image that a run shows."""

    t: Literal["image"]


class TextMessage(BaseModel):
    """Text that a run shows."""

    t: Literal["text"]
    text: str


class TableMessage(BaseModel):
    """A table whose cells are JSON values or pictures."""

    t: Literal["table"]
    columns: list[JsonValue]
    rows: list[list[Annotated[Picture | JsonValue, Field(union_mode="left_to_right")]]]


class ConfusionMessage(BaseModel):
    """A confusion matrix, with a row of counts for each true class."""

    t: Literal["confusion"]
    classes: list[str] = Field(min_length=1, max_length=MAX_CLASSES)
    counts: list[Annotated[list[NonNegativeInt], Field(max_length=MAX_CLASSES)]] = Field(max_length=MAX_CLASSES)
    wrong_among_others: NonNegativeInt | None = None  # of the last count, if the last class stands for all the rest


Content = ImageMessage | TextMessage | TableMessage | ConfusionMessage
_ADAPTER: TypeAdapter[Content] = TypeAdapter(Annotated[Content, Field(discriminator="t")])


@dataclass(frozen=True, eq=False)
class Exhibit:
    """What a run showed under one name at one step."""

    name: str
    step: int
    content: Content
    size: int  # roughly, in bytes


class Gallery:
    """A run's exhibits, in bounded memory. At a limit, each name keeps its latest and an even spread of the rest."""

    def __init__(self) -> None:
        self.by_name: dict[str, list[Exhibit]] = {}  # each list is in order of step
        self._sizes: dict[str, int] = {}  # the total for each name

    def add(self, message: Message) -> None:
        """Add a message's exhibit, in place of those of its name from its step on. Raises if it is malformed."""
        name = str(message.get("name", "confusion matrix"))
        step = int(message.get("s", 0))
        if name not in self.by_name and len(self.by_name) >= MAX_NAMES:
            return
        content = _parse_content(message)
        size = len(content.png if isinstance(content, ImageMessage) else repr(content))
        earlier = [exhibit for exhibit in self.by_name.get(name, ()) if exhibit.step < step]
        self._replace(name, [*earlier, Exhibit(name, step, content, size)])
        if len(self.by_name[name]) > MAX_STEPS:
            self._evict_one(name)
        self._evict_to_fit()

    def rewind(self, step: int) -> None:
        """Drop the exhibits beyond `step`."""
        for name, exhibits in list(self.by_name.items()):
            pop_after_step(exhibits, step, attrgetter("step"))
            self._replace(name, exhibits)

    def _evict_to_fit(self) -> None:
        """Evict from the largest name until all fit in MAX_BYTES, or each name has only its latest left."""
        while sum(self._sizes.values()) > MAX_BYTES:
            names = [name for name, exhibits in self.by_name.items() if len(exhibits) > 1]
            if not names:
                return
            self._evict_one(max(names, key=self._sizes.__getitem__))

    def _evict_one(self, name: str) -> None:
        """Drop the exhibit that leaves the smallest gap in steps. Of two, that is the earlier."""
        exhibits = self.by_name[name]
        inner = range(1, len(exhibits) - 1)
        index = min(inner, key=lambda index: exhibits[index + 1].step - exhibits[index - 1].step, default=0)
        self._sizes[name] -= exhibits.pop(index).size

    def _replace(self, name: str, exhibits: list[Exhibit]) -> None:
        self.by_name[name] = exhibits
        self._sizes[name] = sum(exhibit.size for exhibit in exhibits)
        if not exhibits:
            del self.by_name[name]


def nearest_to_step(exhibits: Sequence[Exhibit], step: int | None) -> Exhibit:
    """The exhibit nearest to `step`, or without a step the latest."""
    return exhibits[-1] if step is None else min(exhibits, key=lambda exhibit: abs(exhibit.step - step))


def _parse_content(message: Message) -> Content:
    """Validate a message, after cutting its rows and its text to their limits."""
    limits = {"rows": MAX_ROWS, "text": MAX_TEXT}
    truncated = {key: message[key][:limit] for key, limit in limits.items() if key in message}
    return _ADAPTER.validate_python(message | truncated)

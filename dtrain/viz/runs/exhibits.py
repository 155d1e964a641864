"""What a run shows besides numbers: images, text, tables and confusion matrices, each over the steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Literal

from pydantic import BaseModel, Field, JsonValue, NonNegativeInt, StringConstraints, TypeAdapter

from dtrain.link.messages import MAX_CLASSES, MAX_ROWS, MAX_TEXT, Message
from dtrain.link.view import abandon

KINDS = ("image", "text", "table", "confusion")
MAX_NAMES = 12
MAX_STEPS = 200  # for each name
MAX_BYTES = 32_000_000  # over all names


class Picture(BaseModel):
    png: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9+/]*=*$")]


class ImageMessage(Picture):
    t: Literal["image"]


class TextMessage(BaseModel):
    t: Literal["text"]
    text: str


class TableMessage(BaseModel):
    t: Literal["table"]
    columns: list[JsonValue]
    rows: list[list[Annotated[Picture | JsonValue, Field(union_mode="left_to_right")]]]


class ConfusionMessage(BaseModel):
    t: Literal["confusion"]
    classes: list[str] = Field(min_length=1, max_length=MAX_CLASSES)
    counts: list[Annotated[list[NonNegativeInt], Field(max_length=MAX_CLASSES)]] = Field(max_length=MAX_CLASSES)


Content = ImageMessage | TextMessage | TableMessage | ConfusionMessage
_ADAPTER: TypeAdapter[Content] = TypeAdapter(Annotated[Content, Field(discriminator="t")])


@dataclass(frozen=True, eq=False)
class Exhibit:
    name: str
    step: int
    content: Content
    size: int


class Gallery:
    """Owns a run's exhibits. Short of room, each name keeps its latest and an even spread of the rest."""

    def __init__(self) -> None:
        self.by_name: dict[str, list[Exhibit]] = {}  # in order of step
        self._sizes: dict[str, int] = {}

    def add(self, message: Message) -> None:
        name, step = str(message.get("name", "confusion matrix")), int(message.get("s", 0))
        if name not in self.by_name and len(self.by_name) >= MAX_NAMES:
            return
        content = _content(message)
        size = len(content.png if isinstance(content, ImageMessage) else repr(content))
        earlier = [exhibit for exhibit in self.by_name.get(name, ()) if exhibit.step < step]
        self._keep(name, [*earlier, Exhibit(name, step, content, size)])
        if len(self.by_name[name]) > MAX_STEPS:
            self._thin(name)
        while sum(self._sizes.values()) > MAX_BYTES and (
            names := [name for name, exhibits in self.by_name.items() if len(exhibits) > 1]
        ):
            self._thin(max(names, key=self._sizes.__getitem__))

    def rewind(self, step: int) -> None:
        for name, exhibits in list(self.by_name.items()):
            abandon(exhibits, step, attrgetter("step"))
            self._keep(name, exhibits)

    def _thin(self, name: str) -> None:
        """Drop the one that leaves the smallest gap."""
        exhibits = self.by_name[name]
        inner = range(1, len(exhibits) - 1)
        index = min(inner, key=lambda index: exhibits[index + 1].step - exhibits[index - 1].step, default=0)
        self._sizes[name] -= exhibits.pop(index).size

    def _keep(self, name: str, exhibits: list[Exhibit]) -> None:
        self.by_name[name], self._sizes[name] = exhibits, sum(exhibit.size for exhibit in exhibits)
        if not exhibits:
            del self.by_name[name]


def at_step(exhibits: Sequence[Exhibit], step: int | None) -> Exhibit:
    """The nearest to a step, or without one the latest."""
    return exhibits[-1] if step is None else min(exhibits, key=lambda exhibit: abs(exhibit.step - step))


def _content(message: Message) -> Content:
    limits = {"rows": MAX_ROWS, "text": MAX_TEXT}
    return _ADAPTER.validate_python(message | {key: message[key][: limits[key]] for key in limits if key in message})

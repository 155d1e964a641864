"""What a run shows besides numbers: images, text, tables and confusion matrices, each over the steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, JsonValue, StringConstraints, TypeAdapter

from dtrain.link.messages import Message

KINDS = ("image", "text", "table", "confusion")
MAX_NAMES = 12
MAX_STEPS = 200  # for each name
MAX_BYTES = 32_000_000  # over all names
MAX_ROWS = 200
MAX_TEXT = 100_000
MAX_CLASSES = 20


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


class ConfusionMatrix(NamedTuple):
    """Of very many classes, those with the most mistakes."""

    classes: list[str]
    counts: list[list[int]]
    totals: list[int]  # of each true class, over all predictions
    class_count: int
    t: str = "confusion"


Content = ImageMessage | TextMessage | TableMessage | ConfusionMatrix
_ADAPTER: TypeAdapter[Content] = TypeAdapter(
    Annotated[ImageMessage | TextMessage | TableMessage, Field(discriminator="t")]
)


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
            self._keep(name, [exhibit for exhibit in exhibits if exhibit.step <= step])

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
    if message["t"] == "confusion":
        return _most_confused(message["classes"], message["counts"])
    limits = {"rows": MAX_ROWS, "text": MAX_TEXT}
    return _ADAPTER.validate_python(message | {key: message[key][: limits[key]] for key in limits if key in message})


def _most_confused(classes: Sequence[Any], rows: Sequence[Sequence[int]]) -> ConfusionMatrix:
    counts = np.array(rows, dtype=int).reshape(len(classes), len(classes))
    mistakes = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    kept = np.sort(np.argsort(-mistakes, kind="stable")[:MAX_CLASSES])
    names = [str(classes[index]) for index in kept]
    return ConfusionMatrix(names, counts[np.ix_(kept, kept)].tolist(), counts.sum(1)[kept].tolist(), len(classes))

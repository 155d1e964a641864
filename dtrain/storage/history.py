"""What a run's journal says of the steps that led to where it stands."""

from pathlib import Path

from dtrain.link import journal
from dtrain.link.messages import Message


def surviving(folder: Path, kinds: tuple[str, ...]) -> list[Message]:
    """The messages of these kinds, less those of the steps that a rollback or a resume has abandoned."""
    kept: list[Message] = []
    for message in journal.read(folder, (*kinds, "start", "ack")):
        if message["t"] == "start" or (message["t"] == "ack" and message["a"] == "rollback" and message["ok"]):
            while kept and kept[-1]["s"] > message["s"]:
                kept.pop()
        if message["t"] in kinds:
            kept.append(message)
    return kept

"""Reading run folders of earlier formats.

Their checkpoints are converted in memory and never rewritten, so no kill can harm them. A folder of format 1 is a
checkpoint tree of one line.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dtrain.link import journal
from dtrain.link.messages import RESERVED
from dtrain.storage import history
from dtrain.storage.changes import USER, ChangeLog
from dtrain.storage.tree import Info, Pin, Tree


def convert_checkpoint(old: dict[str, Any]) -> dict[str, Any]:
    """Convert a checkpoint of any format to the present one, with the rows that format 1 kept in it as "history"."""
    is_format1 = "history" in old["state"]["progress"]
    converted = _format1_to_2(old) if is_format1 else old | {"history": []}
    is_format2 = "grown" in converted["state"]
    return _format2_to_3(converted) if is_format2 else converted


def _format2_to_3(old: dict[str, Any]) -> dict[str, Any]:
    """Convert all but the user's attributes, which only the start that has the objects can read."""
    state = old["state"]
    grown = state.pop("grown")
    state |= {"settings": old["model"]["model_params"].pop("settings"), "blocks": {}, "restructured": bool(grown)}
    for rank in state["ranks"]:
        rank["hooks"] = rank["hooks"] | {"attributes": {"values": {}, "grown": grown} | rank["hooks"]["attributes"]}
    return old


def _format1_to_2(old: dict[str, Any]) -> dict[str, Any]:
    state = old["state"]
    progress = state["progress"]
    state["scores"] = {key: progress.pop(key) for key in ("valid", "best", "best_step", "stale")} | {"valid_step": None}
    state["matmul"] = progress.pop("products", {})
    state["losses"] = None
    progress["rebatched"] = []
    hooks = {"declared": state.pop("hooks"), "attributes": {}}
    state["ranks"] = [rank | {"hooks": hooks, "data": {}} for rank in state["ranks"]]
    state["grown"] = {}
    average = state["average"] or {"count": 0}
    tensors = {key: dict(enumerate(average[key])) if average["count"] else {} for key in ("raw", "mean")}
    state["average"] = average | tensors
    live_settings = {ack["key"]: ack["val"] for ack in state["changes"] if ack["key"] not in (None, "lr")}
    old["model"]["model_params"]["settings"] |= live_settings
    return old | {"history": progress.pop("history")}


def settings_as_in_format2(values: Mapping[str, Any]) -> dict[str, Any]:
    """Spell today's settings as format 2 did. It had no `accumulate = auto`, and its default was one pass."""
    is_auto = values.get("accumulate") == "auto"
    return {**values, "accumulate": 1} if is_auto else dict(values)


def tree_from_format1(folder: Path) -> Tree:
    """Make the checkpoint tree of a run of format 1, which had no tree.json."""
    tree = Tree()
    if user_changes := [change for change in ChangeLog(folder).surviving.values() if change.by == USER]:
        change = max(user_changes)  # format 1 kept the checkpoint before the user's latest change
        tree.add_pin(
            Pin(line=0, step=change.step, causes=[str(change.command)], suspect=True, undoable=True, recovered=True)
        )
    for start in journal.read(folder, "start"):
        tree.metric = start["best_metric"]
        tree.sign = 1 if start["best_mode"] == "max" else -1
    return tree


def fill_format1_scores(infos: list[Info], folder: Path) -> list[Info]:
    """Fill in the scores of checkpoints of format 1, which are in the journal alone, and return `infos`."""
    format1_by_step = {info.step: info for info in infos if info.format == 1}
    if not format1_by_step:
        return infos
    for message in history.surviving(folder, ("tm",), line=0):
        info = format1_by_step.get(message["s"])
        if info and not message.get("by_hand"):
            info.epoch = message["ep"]
            info.valid = {name: float(value) for name, value in message.items() if name not in RESERVED}
    return infos

"""Reading run folders of earlier formats. Their checkpoints are converted in memory and never rewritten, so no kill can
harm them. A folder of format 1 is a tree of one line.
"""

from pathlib import Path
from typing import Any

from dtrain.link import journal
from dtrain.link.messages import RESERVED
from dtrain.storage import history
from dtrain.storage.changes import USER, ChangeLog
from dtrain.storage.tree import Info, Pin, Tree


def checkpoint(old: dict[str, Any]) -> dict[str, Any]:
    """In today's layout. The entry "history" has the rows that format 1 kept in each checkpoint."""
    converted = _from_format1(old) if "history" in old["state"]["progress"] else old | {"history": []}
    return _from_format2(converted) if "grown" in converted["state"] else converted


def _from_format2(old: dict[str, Any]) -> dict[str, Any]:
    """The user's attributes keep their form, since only the start that has the objects can read them."""
    state = old["state"]
    grown = state.pop("grown")
    state |= {"settings": old["model"]["model_params"].pop("settings"), "blocks": {}, "restructured": bool(grown)}
    for rank in state["ranks"]:
        rank["hooks"] = rank["hooks"] | {"attributes": {"values": {}, "grown": grown} | rank["hooks"]["attributes"]}
    return old


def _from_format1(old: dict[str, Any]) -> dict[str, Any]:
    state = old["state"]
    progress = state["progress"]
    state["scores"] = {key: progress.pop(key) for key in ("valid", "best", "best_step", "stale")} | {"valid_step": None}
    state["matmul"], state["losses"], progress["rebatched"] = progress.pop("products", {}), None, []
    hooks = {"declared": state.pop("hooks"), "attributes": {}}
    state["ranks"] = [own | {"hooks": hooks, "data": {}} for own in state["ranks"]]
    state["grown"] = {}
    average = state["average"] or {"count": 0}
    tensors = {key: dict(enumerate(average[key])) if average["count"] else {} for key in ("raw", "mean")}
    state["average"] = average | tensors
    live = {ack["key"]: ack["val"] for ack in state["changes"] if ack["key"] not in (None, "lr")}
    old["model"]["model_params"]["settings"] |= live
    return old | {"history": progress.pop("history")}


def first_tree(folder: Path) -> Tree:
    """Format 1 kept the checkpoint before the latest change by hand."""
    tree = Tree()
    for change in sorted(change for change in ChangeLog(folder).surviving.values() if change.by == USER)[-1:]:
        tree.add_pin(
            Pin(line=0, step=change.step, causes=[str(change.command)], suspect=True, undoable=True, recovered=True)
        )
    for start in journal.read(folder, "start"):
        tree.metric, tree.sign = start["best_metric"], 1 if start["best_mode"] == "max" else -1
    return tree


def scored(infos: list[Info], folder: Path) -> list[Info]:
    """Format 1 had the scores of its checkpoints in the journal alone."""
    if old := {info.step: info for info in infos if info.format == 1}:
        for message in history.surviving(folder, ("tm",), line=0):
            if (info := old.get(message["s"])) and not message.get("by_hand"):
                info.epoch = message["ep"]
                info.valid = {name: float(value) for name, value in message.items() if name not in RESERVED}
    return infos

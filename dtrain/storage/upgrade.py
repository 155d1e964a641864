"""Reading checkpoints of format 1. They are converted in memory, and never rewritten."""

from typing import Any


def upgraded(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """In today's layout. The entry "history" has the rows that format 1 kept in each checkpoint."""
    state = checkpoint["state"]
    progress = state["progress"]
    if "history" not in progress:
        return checkpoint | {"history": []}
    state["scores"] = {key: progress.pop(key) for key in ("valid", "best", "best_step", "stale")}
    state["matmul"] = progress.pop("products", {})
    average = state["average"] or {"count": 0}
    tensors = {key: dict(enumerate(average[key])) if average["count"] else {} for key in ("raw", "mean")}
    state["average"] = average | tensors
    live = {ack["key"]: ack["val"] for ack in state["changes"] if ack["key"] not in (None, "lr")}
    checkpoint["model"]["model_params"]["settings"] |= live
    return checkpoint | {"history": progress.pop("history")}

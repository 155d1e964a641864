"""The parts of the page that are text: the summary and the tables."""

import json
from collections.abc import Sequence
from typing import Any

from dtrain.viz import markup
from dtrain.viz.curves import Shown
from dtrain.viz.history import History

# These differ between any two runs, and so say nothing in a comparison.
INCIDENTAL = ("model_dir", "port", "dashboard")
MAX_LISTED = 200  # commands


def render(shown: Sequence[Shown], focus: Shown | None) -> dict[str, str]:
    """The HTML of each panel, by its name in page.html."""
    if focus is None:
        return {"summary": markup.render("empty"), "comparison": "", "images": "", "commands": "", "settings": ""}
    history = focus.history
    title = focus.run.name if len(shown) > 1 else ""
    return {
        "summary": markup.render("summary", _figures(focus), len(shown) > 1),
        "comparison": _comparison(shown) if len(shown) > 1 else "",
        "images": markup.render("images", history.images.values()) if history.images else "",
        "commands": markup.render("commands", title, list(history.acks)[: -MAX_LISTED - 1 : -1]),
        "settings": markup.render("settings", title, _settings(history)),
    }


def _figures(shown: Shown) -> dict[str, Any]:
    run, history, color = shown
    start, state = history.latest["start"], history.latest["state"]
    total, per_epoch = start.get("total"), start.get("steps_per_epoch")
    best = history.bests[-1] if history.bests else {}
    # With several validation sets, the run starts with "top1" as its goal and reports "set/top1".
    goal = start.get("best_metric")
    goal = goal if goal in best else next((name for name in best if name.endswith(f"/{goal}")), goal)
    return {
        "name": run.name,
        "color": color,
        "state": run.state,
        "reason": state.get("reason") if state.get("state") == run.state else None,
        "start": start,
        "step": history.step,
        "total": total,
        "percent": min(100 * history.step / total, 100) if total else 0,
        "epoch": round(history.step / per_epoch, 2) if per_epoch else None,
        "epochs": round(total / per_epoch, 2) if total and per_epoch else None,
        "elapsed": float(history.seconds_at(history.step)),
        "eta": history.latest["sys"].get("eta"),
        "speed": history.latest["sys"].get("speed"),
        "lr": history.lr,
        "loss": history.latest["tb"].get("loss"),
        "best_metric": goal,
        "best": best.get(str(goal)),
        "best_step": best.get("s"),
    }


def _settings(history: History) -> list[tuple[str, str, str]]:
    """Name, value in force and origin, with those that somebody chose first."""
    start = history.latest["start"]
    values, origins = dict(start.get("settings", {})), dict(start.get("origins", {}))
    for ack in history.acks:
        in_force = ack.get("ok") and not ack.get("dropped_later") and ack.get("s", 0) <= history.step
        if in_force and ack.get("a") == "set" and ack.get("key") in values:
            values[ack["key"]], origins[ack["key"]] = ack.get("val"), f"command at step {ack.get('s', 0):,}"
    rows = [(name, _spell(value), str(origins.get(name, ""))) for name, value in values.items()]
    return sorted(rows, key=lambda row: "default" in row[2])


def _comparison(shown: Sequence[Shown]) -> str:
    settings = [{name: value for name, value, _ in _settings(history)} for _, history, _ in shown]
    names = dict.fromkeys(name for values in settings for name in values if name not in INCIDENTAL)
    differing = [name for name in names if len({values.get(name) for values in settings if values}) > 1]
    return markup.render("comparison", differing, list(zip(map(_figures, shown), settings, strict=True)))


def _spell(value: Any) -> str:
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

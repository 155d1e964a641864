"""`dtrain runs`: a table of the runs in some folders."""

import argparse
import time
from pathlib import Path
from typing import Any

from rich.text import Text

from dtrain.errors import ConfigError
from dtrain.link import display
from dtrain.link.folders import default_root, find_runs, status_of
from dtrain.text_table import text_table

STYLES = {"running": "green", "paused": "yellow", "finished": "blue", "failed": "red", "dead": "red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="*", type=Path, metavar="FOLDER", help="runs, or folders that hold runs (./runs)"
    )


def run(args: argparse.Namespace) -> None:
    roots = args.folders or [default_root()]
    for root in roots:
        if not root.is_dir():
            raise ConfigError(f"{root} is not a folder. Give a run folder or a work_dir.")
    statuses = {folder: status_of(folder) for root in roots for folder in find_runs(root)}
    if not statuses:
        print(f"No runs in {', '.join(str(root.absolute()) for root in roots)}.")
        return
    rows: list[list[Any]] = []
    for folder, status in sorted(statuses.items(), key=lambda item: item[1].get("ts", 0)):
        state = Text(display.printable(status["state"]), STYLES.get(status["state"], ""))
        rows.append([display.printable(folder), state, *map(display.printable, _figures(status))])
    print(text_table(("run", "state", "step", "epoch", "lr", "best", "left", "updated"), rows, left=2, styled=True))


def _figures(status: dict[str, Any]) -> list[str]:
    metric, best = status.get("best_metric"), status.get("best") or {}
    return [
        f"{display.number(status.get('step'))}/{display.number(status.get('total'))}",
        display.number(status.get("epoch")),
        display.number(status.get("lr")),
        f"{metric} {display.number(best[metric])}" if metric in best else display.MISSING,
        display.duration(status.get("eta") if status["state"] == "running" else None),
        f"{display.duration(max(time.time() - status['ts'], 0))} ago" if "ts" in status else display.MISSING,
    ]

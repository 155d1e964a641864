"""`dtrain runs`: a table of the runs in some folders, with the settings in which they differ."""

import argparse
import csv
import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.text import Text

from dtrain.config.paths import address_of
from dtrain.errors import ConfigError, did_you_mean, join_names
from dtrain.link import display
from dtrain.link.folders import default_root, find_runs
from dtrain.storage import remote_runs
from dtrain.summaries.ranking import AVERAGED_SETTINGS, Ranking
from dtrain.summaries.run import SummarizedRun
from dtrain.summaries.table import BEST, LEFT_OUT, NOT_COMPARABLE, RunRow, RunTable
from dtrain.utils.spreadsheet import escape_csv_formula
from dtrain.utils.text_table import text_table

STATE_STYLES = {
    "running": "green",
    "paused": "yellow",
    "waiting": "yellow",
    "finished": "blue",
    "failed": "red",
    "dead": "red",
    "pruned": "dim",
}
STANDING_NOTES = {
    LEFT_OUT: "its study now has other code, other settings or another start",
    NOT_COMPARABLE: "its metric, its data, its loss or its study's code is not that of the runs that are ranked",
}
MAX_SETTING_COLUMNS = 8  # in the terminal
MAX_CELL_WIDTH = 40  # of a setting's value and of the steering, in the terminal

Runs = Mapping[str, SummarizedRun]  # by name
Values = Mapping[str, Mapping[str, Any]]  # of each run's settings, by its name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="*", metavar="FOLDER", help="runs, or folders or URLs that hold runs (./runs)")
    parser.add_argument("--sort", metavar="COLUMN", help="best (the best first), run, state, step or a setting")
    parser.add_argument("--group", action="store_true", help="one row for runs that differ only in seed or fold")
    parser.add_argument("--where", default="", metavar="TERMS", help="such as 'finished lr_initial<0.1'")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--csv", action="store_true", help="print CSV, with every digit")
    formats.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    roots = list(map(remote_runs.open_root, args.folders)) or [default_root()]
    found = (_summarize(folder) for root in roots for folder in find_runs(root))
    runs = {run.name: run for run in sorted(found, key=lambda run: run.status.get("ts", 0))}
    table = RunTable(Ranking(list(runs.values())), mean_of_seeds=args.group)
    default_column = "best" if args.group else ""
    rows = table.select(_sort_key(table, args.sort or default_column), args.where)
    settings = [name for name in table.columns if not (args.group and name in AVERAGED_SETTINGS)]
    values = {name: table.ranking.setting_values(run) for name, run in runs.items()}
    records = [_record(row, values[row.names[0]], settings, args.group) for row in rows]
    if args.json:
        print(json.dumps(records, indent=1))
    elif args.csv:
        _print_csv(records)
    elif not runs:
        print(f"No runs in {', '.join(address_of(root.absolute()) for root in roots)}.")
    else:
        _print_table(rows, runs, values, settings, args.group)


def _summarize(folder: Path) -> SummarizedRun:
    run = SummarizedRun.from_folder(folder)
    run.name = address_of(folder)
    return run


def _sort_key(table: RunTable, column: str) -> str:
    """Translate the column of --sort to the table's sort key. Raises ConfigError for an unknown one."""
    if column in ("best", "score", table.metric):
        return table.default_sort
    known = ("", "best", "run", "state", "step", *table.columns)
    if column not in known:
        hint = did_you_mean(column, known) or f" Choose from: {join_names(known[1:])}."
        raise ConfigError(f"--sort {column}: that is no column, nor a setting in which these runs differ.{hint}")
    return column


def _record(row: RunRow, values: Mapping[str, Any], settings: list[str], grouped: bool) -> dict[str, Any]:
    """A row for --json and --csv. A setting that has the name of a fixed column gets the prefix "setting."."""
    fixed = {"run": row.names[0], "state": row.state, "step": int(row.step), "metric": row.metric, "score": row.score}
    if grouped:
        fixed |= {"spread": row.spread, "count": row.scored}
    fixed["standing"] = row.standing
    fixed["steered"] = ", ".join(row.steering)
    return fixed | {f"setting.{name}" if name in fixed else name: values.get(name) for name in settings}


def _print_csv(records: list[dict[str, Any]]) -> None:
    if not records:
        return
    writer = csv.writer(sys.stdout)
    writer.writerow(map(escape_csv_formula, records[0].keys()))
    for record in records:
        cells = ["" if value is None else display.setting_in_full(value) for value in record.values()]
        writer.writerow(map(escape_csv_formula, cells))


def _print_table(rows: list[RunRow], runs: Runs, values_by_run: Values, settings: list[str], grouped: bool) -> None:
    shown_settings = settings[:MAX_SETTING_COLUMNS]
    any_steered = any(row.steering for row in rows)
    lines: list[list[str | Text]] = []
    for row in rows:
        run = runs[row.names[0]]
        values = [display.setting(values_by_run[run.name].get(name, display.MISSING)) for name in shown_settings]
        if any_steered:
            values.append(", ".join(row.steering))
        best = display.MISSING if row.score is None else f"{row.metric} {display.number(row.score)}"
        figures = [best, display.number(row.spread), str(row.scored)] if grouped else _progress_cells(run.status, best)
        state = Text(display.printable(row.state), STATE_STYLES.get(row.state, ""))
        cells = [*map(_truncate, values), *figures]
        lines.append([display.printable(row.label), state, *map(display.printable, cells), _standing(row)])
    text_titles = ["run", "state", *map(display.printable, shown_settings)]
    if any_steered:
        text_titles.append("steered")
    figure_titles = ("best", "spread", "count") if grouped else ("step", "epoch", "lr", "best", "left", "updated")
    print(text_table([*text_titles, *figure_titles, ""], lines, left=len(text_titles), styled=True))
    for standing, note in STANDING_NOTES.items():
        if any(row.standing == standing for row in rows):
            print(f"A run is {standing} if {note}.")
    if omitted := settings[MAX_SETTING_COLUMNS:]:
        print(f"They also differ in {display.printable(join_names(omitted))}, which --csv and --json include.")


def _standing(row: RunRow) -> Text:
    return Text(row.standing, "bold" if row.standing == BEST else "dim")


def _truncate(cell: str) -> str:
    return cell if len(cell) <= MAX_CELL_WIDTH else f"{cell[: MAX_CELL_WIDTH - 3]}..."


def _progress_cells(status: dict[str, Any], best: str) -> list[str]:
    return [
        f"{display.number(status.get('step'))}/{display.number(status.get('total'))}",
        display.number(status.get("epoch")),
        display.number(status.get("lr")),
        best,
        display.duration(status.get("eta") if status["state"] == "running" else None),
        f"{display.duration(max(time.time() - status['ts'], 0))} ago" if "ts" in status else display.MISSING,
    ]

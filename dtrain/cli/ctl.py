"""`dtrain ctl`: send one command to a run and print its answer."""

import argparse
import os
from pathlib import Path
from typing import Any

from dtrain.config.paths import local_path
from dtrain.errors import ConfigError, did_you_mean
from dtrain.link import display
from dtrain.link.address import TOKEN_VARIABLE
from dtrain.link.client import Client
from dtrain.link.folders import find_runs, status_of
from dtrain.link.messages import Command
from dtrain.link.status import STATUS, is_live

USAGE = {
    "lr RATE": "set the learning rate; the curve carries on from there",
    "scale FACTOR": "multiply the rest of the curve",
    "reset": "return to the configured curve",
    "set KEY VALUE": "change momentum, weight_decay, clip_norm or a live setting of the app",
    "pause": "wait between two steps",
    "resume": "carry on after a pause",
    "save": "write a checkpoint",
    "validate": "validate now",
    "stop": "save, then end the run",
    "rollback [STEP]": "go to a checkpoint, or to before a harmful change; the run need not be live",
    "checkpoints": "list the checkpoints that are kept, and why",
    "skip": "pass over the next batch",
    "profile": "profile the next few steps, and print where their time went",
    "status": "show how the run is doing; it need not be live",
}
ACTIONS = [usage.split()[0] for usage in USAGE]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "dtrain ctl [--timeout SECONDS] RUN COMMAND [VALUE ...]"
    parser.epilog = "commands:\n" + "\n".join(f"  {usage:<19}{effect}" for usage, effect in USAGE.items())
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="to wait for the answer (600)")
    parser.add_argument("run", metavar="RUN", help=f"a run folder, or HOST:PORT with the token in ${TOKEN_VARIABLE}")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    folder = local_path(args.run, "RUN")
    if args.words == ["checkpoints"]:
        print(_checkpoints(folder))
        return
    command = _parse(args.words or ["status"])
    if not 0 < args.timeout < 1e9:
        raise ConfigError(f"--timeout needs a number of seconds above 0, not {args.timeout:g}.")
    if command.a == "rollback" and (folder / "checkpoints").is_dir() and not is_live(folder):
        from dtrain.storage import offline

        print(
            f"{command}: {display.outcome(offline.rollback(folder, command))}. The run's next start goes on from there."
        )
        return
    if (folder / STATUS).exists():
        if command.a == "status":
            print(_describe(status_of(folder)))
            return
        if not is_live(folder):
            raise ConfigError(f"{folder} takes no commands: its state is {status_of(folder)['state']}.")
        client = Client(folder, offset="end")
    elif ":" in args.run and not folder.exists():
        if not os.environ.get(TOKEN_VARIABLE):
            raise ConfigError(f"To reach {args.run}, set {TOKEN_VARIABLE} to the token in the run's link.json.")
        client = Client(args.run, os.environ[TOKEN_VARIABLE], offset="end")
    else:
        live = ", ".join(display.printable(run) for run in find_runs(folder) if is_live(run))
        hint = f"Live runs in it: {live}" if live else "`dtrain runs` lists them."
        raise ConfigError(f"{folder} is not a run folder. {hint}")
    with client:
        answer = client.send(command, timeout=args.timeout)
    if not answer["ok"]:
        raise ConfigError(display.printable(f"{command}: {display.outcome(answer)}"))
    if command.a == "status":
        print(_describe(answer["status"]))
    else:
        lines = [f"{command}: {display.outcome(answer)}", *answer.get("report", "").splitlines()]
        print(*map(display.printable, lines), sep="\n")


def _parse(words: list[str]) -> Command:
    if words[0] not in ACTIONS:
        hint = did_you_mean(words[0], ACTIONS) or f" The commands are {', '.join(ACTIONS)}."
        raise ConfigError(f"{words[0]} is not a command.{hint}")
    return Command.from_words(words)


def _checkpoints(folder: Path) -> str:
    from rich.filesize import decimal

    from dtrain.storage import offline
    from dtrain.utils.text_table import text_table

    if not (folder / "checkpoints").is_dir():
        raise ConfigError(f"{folder} is not a run folder. `dtrain runs` lists them.")
    metric, kept = offline.listing(folder)
    rows = [(c["label"], display.number(c["score"]), decimal(c["size"]), "; ".join(c["why"])) for c in kept]
    table = text_table(("step", metric, "size", "why"), [list(map(display.printable, row)) for row in rows], left=4)
    frozen = offline.shared_bytes(folder)
    shared = f"\nThey share {decimal(frozen)} of frozen weights." if frozen else ""
    return table + shared if rows else f"{folder} has no checkpoint yet."


def _describe(status: dict[str, Any]) -> str:
    def metrics(key: str) -> str:
        return ", ".join(f"{name} {display.number(value)}" for name, value in (status.get(key) or {}).items())

    state = status.get("state", "starting")
    rows = {"name": status.get("name"), "state": f"{state} ({status['reason']})" if status.get("reason") else state}
    if "step" in status:
        rows["step"] = f"{display.number(status['step'])} of {display.number(status.get('total'))}"
        rows["epoch"] = display.number(status.get("epoch"))
        rows["lr"] = display.number(status.get("lr"))
    if state == "running":
        rows["speed"] = f"{display.number(status.get('speed'))} samples/s"
        rows["time left"] = display.duration(status.get("eta"))
    rows["valid"] = metrics("valid")
    rows["best"] = metrics("best") and f"{metrics('best')} (step {display.number(status.get('best_step'))})"
    return "\n".join(f"{label:<11}{display.printable(value)}" for label, value in rows.items() if value)

"""`dtrain ctl`: send one command to a run and print its answer."""

import argparse
import os
from pathlib import Path
from typing import Any

from dtrain.config.paths import run_path, url_of
from dtrain.errors import ConfigError, did_you_mean
from dtrain.link import display, journal
from dtrain.link.address import TOKEN_VARIABLE
from dtrain.link.client import Client
from dtrain.link.folders import find_runs, status_of
from dtrain.link.messages import Command, ForkOrder
from dtrain.link.status import STATUS, is_live, is_locked, shown_state
from dtrain.summaries.study_index import STUDY_INDEX

# The commands that `dtrain ctl` accepts, with their help. `Command` says how to add one.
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
    "rollback [STEP]": "go to a checkpoint, or to before a harmful or the last change; the run need not be live",
    "fork [STEP] [K=V]": "try other settings, or lr=RATE, in a new run beside this one; from now, best or a step",
    "checkpoints": "list the checkpoints that are kept, and why",
    "skip": "pass over the next batch",
    "profile": "profile the next few steps, and print where their time went",
    "status": "show how the run is doing; it need not be live",
}
COMMAND_NAMES = [usage.split()[0] for usage in USAGE]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "dtrain ctl [--timeout SECONDS] RUN COMMAND [VALUE ...]"
    parser.epilog = "commands:\n" + "\n".join(f"  {usage:<19}{effect}" for usage, effect in USAGE.items())
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="to wait for the answer (600)")
    parser.add_argument("run", metavar="RUN", help=f"a run folder, or HOST:PORT with the token in ${TOKEN_VARIABLE}")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    """Answer from the run's folder where that is enough, and otherwise send the command to its trainer."""
    folder = run_path(args.run)
    if url_of(folder):
        _refresh(folder)
    if args.words == ["checkpoints"]:
        print(_format_checkpoints(folder))
        return
    command = _parse_command(args.words or ["status"])
    if not 0 < args.timeout < 1e9:
        raise ConfigError(f"--timeout needs a number of seconds above 0, not {args.timeout:g}.")
    if command.a == "rollback" and (folder / "checkpoints").is_dir() and not is_live(folder):
        _roll_back_offline(folder, command)
    elif command.a == "fork" and (folder / STATUS).exists() and (advice := _fork_by_hand(folder, command)):
        print(advice)
    elif command.a == "status" and (folder / STATUS).exists():
        print(_format_status(_read_status(folder)))
    else:
        with _connect(args.run, folder) as client:
            answer = client.send(command, timeout=args.timeout)
        _print_answer(command, answer)


def _refresh(folder: Path) -> None:
    from dtrain.storage import remote_runs

    if not remote_runs.refresh(folder):
        raise ConfigError(f"{url_of(folder)} is not a run folder. `dtrain runs` lists them.")


def _read_status(folder: Path) -> dict[str, Any]:
    """A run's status. One from the store was written before the checkpoint that came with it had been sent."""
    status = status_of(folder)
    if status["state"] == "stopped" and (folder.parent / STUDY_INDEX).exists():
        from dtrain.summaries.ranking import Ranking
        from dtrain.summaries.run import WAITING, SummarizedRun

        if Ranking([SummarizedRun.from_folder(folder)]).runs[0].state == WAITING:
            status |= {"state": WAITING, "reason": "for its study"}
    if url_of(folder) and status.get("remote"):
        from dtrain.remote.working_copy import WorkingCopy

        status["remote"]["checkpoint"] = WorkingCopy(folder).read_ledger().manifest.checkpoint
    return status


def _roll_back_offline(folder: Path, command: Command) -> None:
    from dtrain.storage import offline

    ack = offline.rollback(folder, command)
    print(f"{command}: {display.outcome(ack)}. The run's next start goes on from there.")


def _fork_by_hand(folder: Path, command: Command) -> str:
    """How to make a fork that the run cannot start itself, or "" if it can."""
    from dtrain.storage.checkpoints import read_tree
    from dtrain.summaries.restart import how_to_fork
    from dtrain.summaries.summary import StartMessage

    start = StartMessage.model_validate([{}, *journal.read(folder, "start")][-1])
    why = start.no_forks if is_locked(folder) else "the run is not live here"
    if not why:
        return ""
    order = ForkOrder.model_validate(command.val)
    order.expand_lr(start.settings)
    for key in order.settings:
        if key not in (*start.settings, "fork_lr"):
            raise ConfigError(f"{key} is not a setting.{did_you_mean(key, start.settings)}")
    line, step = read_tree(folder).fork_point(order.at)
    order.at = f"{step}@{line}"
    advice = how_to_fork(start, folder.absolute(), order)
    return f"Nothing was started: {display.printable(why)}. To fork it{advice.how}:\n{display.printable(advice.text)}"


def _connect(target: str, folder: Path) -> Client:
    """Connect to a live run. `target` is its folder or HOST:PORT as typed, and `folder` the same as a path."""
    if (folder / STATUS).exists():
        if not is_live(folder):
            raise ConfigError(
                f"{target} takes no commands: its state is {status_of(folder)['state']}. Start it again to steer it."
                " Until then, status, checkpoints and rollback still work."
            )
        if not is_locked(folder):
            raise ConfigError(f"{target} is being trained on another machine. Give the command there.")
        if status_of(folder).get("suspended"):
            raise ConfigError(f"{target} is suspended, as by Ctrl-Z. It takes commands after `fg` or a SIGCONT.")
        return Client(folder, offset="end")
    if ":" in target and not folder.exists():
        token = os.environ.get(TOKEN_VARIABLE)
        if not token:
            raise ConfigError(f"To reach {target}, set {TOKEN_VARIABLE} to the token in the run's link.json.")
        return Client(target, token, offset="end")
    live = ", ".join(display.printable(run) for run in find_runs(folder) if is_live(run))
    hint = f"Live runs in it: {live}" if live else "`dtrain runs` lists them."
    raise ConfigError(f"{folder} is not a run folder. {hint}")


def _print_answer(command: Command, answer: dict[str, Any]) -> None:
    """Print the trainer's answer, or raise ConfigError if it is a refusal."""
    if not answer["ok"]:
        raise ConfigError(display.printable(f"{command}: {display.outcome(answer)}"))
    if command.a == "status":
        print(_format_status(answer["status"]))
    else:
        lines = [f"{command}: {display.outcome(answer)}", *answer.get("report", "").splitlines()]
        print(*map(display.printable, lines), sep="\n")


def _parse_command(words: list[str]) -> Command:
    if words[0] not in COMMAND_NAMES:
        hint = did_you_mean(words[0], COMMAND_NAMES) or f" The commands are {', '.join(COMMAND_NAMES)}."
        raise ConfigError(f"{words[0]} is not a command.{hint}")
    return Command.from_words(words)


def _format_checkpoints(folder: Path) -> str:
    from rich.filesize import decimal

    from dtrain.storage import offline
    from dtrain.utils.text_table import text_table

    if not (folder / "checkpoints").is_dir():
        raise ConfigError(f"{folder} is not a run folder. `dtrain runs` lists them.")
    metric, checkpoints = offline.listing(folder)
    rows = [
        (entry["label"], display.number(entry["score"]), decimal(entry["size"]), "; ".join(entry["why"]))
        for entry in checkpoints
    ]
    table = text_table(("step", metric, "size", "why"), [list(map(display.printable, row)) for row in rows], left=4)
    shared_bytes = offline.shared_bytes(folder)
    shared = f"\nThey share {decimal(shared_bytes)} of frozen weights." if shared_bytes else ""
    return table + shared if rows else f"{folder} has no checkpoint yet."


def _format_status(status: dict[str, Any]) -> str:
    def format_metrics(key: str) -> str:
        return ", ".join(f"{name} {display.number(value)}" for name, value in (status.get(key) or {}).items())

    state = shown_state({"state": "starting"} | status)
    rows = {"name": status.get("name"), "state": f"{state} ({status['reason']})" if status.get("reason") else state}
    if "step" in status:
        rows["step"] = f"{display.number(status['step'])} of {display.number(status.get('total'))}"
        rows["epoch"] = display.number(status.get("epoch"))
        rows["lr"] = display.number(status.get("lr"))
    if state == "running":
        rows["speed"] = f"{display.number(status.get('speed'))} samples/s"
        rows["time left"] = display.duration(status.get("eta"))
    if remote := status.get("remote"):
        rows["sent"] = ": ".join(filter(None, (remote["checkpoint"] or "no checkpoint yet", remote["error"])))
    rows["valid"] = format_metrics("valid")
    if best := format_metrics("best"):
        rows["best"] = f"{best} (step {display.number(status.get('best_step'))})"
    return "\n".join(f"{label:<11}{display.printable(value)}" for label, value in rows.items() if value)

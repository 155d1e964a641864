"""`dt.main`: an estimator as a program. Nothing else in dtrain parses sys.argv or exits."""

import inspect
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from dtrain.cli import flags
from dtrain.cluster.join import give_up
from dtrain.cluster.launch import rank
from dtrain.config.schema import Schema
from dtrain.errors import ConfigError, Error
from dtrain.estimator import Estimator
from dtrain.trainer import CommandLine, Trainer

FAILURE, MISTAKE, RESUMABLE = 1, 2, 75

# Each but sweep is the Trainer method of that name.
COMMANDS = {
    "train": "Start or resume a run. This is the default.",
    "sweep": "Start, resume or join a study of the settings in the section [sweep].",
    "check": "Test in a dry run that this app resumes exactly, and can learn.",
    "validate": "Score a checkpoint of the run in --model_dir.",
    "test": "Score it on the test split.",
    "predict": "Write its predictions for the test split, or for --input, as a CSV.",
    "export": "Write its model as ONNX (.onnx), for torch.export (.pt2), or in the app's own form.",
    "summary": "Print the module tree with shapes, parameters and FLOPs.",
    "profile": "Time a few steps and name the bottleneck.",
    "find-lr": "Suggest a learning rate from a range test.",
    "tune": "Time the settings that affect speed, and write the winners as an ini file.",
}
# Each is an argument of some of those methods.
OPTIONS = {
    "checkpoint": "Which weights to use: best (the default), latest, a step or a path.",
    "input": "What predict reads: a folder of images, a CSV, or a split such as valid.",
    "output": "Where predict, export, profile, find-lr or tune writes.",
    "steps": "How many steps profile times.",
    "trials": "How many points sweep searches for (default: the whole grid).",
    "jobs": "How many trials sweep runs at once (default: one for each GPU, or for each of up to 4 cores).",
    "prune": "Have sweep stop the worse half of its trials after an eighth, a quarter and a half of their steps.",
    "keep_trials": "Have sweep still rank the trials from before the last edit of the code.",
}
SWITCHES = ("prune", "keep_trials")


def main(estimator: type[Estimator], argv: Sequence[str] | None = None) -> NoReturn:
    """Exits with 0 when done or stopped by a command, 2 for a mistake, 75 when the run can go on, and 1 on failure."""
    try:
        status = _run(estimator, list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        status = RESUMABLE
    except Error as error:
        give_up()
        if rank():
            time.sleep(1)  # if the chief has the same error, the launcher ends this rank before it repeats it
        print(f"error{f' on rank {rank()}' if rank() else ''}: {error}", file=sys.stderr, flush=True)
        status = MISTAKE if isinstance(error, ConfigError) else FAILURE
    sys.exit(status)


def _run(estimator: type[Estimator], words: list[str]) -> int:
    parsed = flags.parse(Schema(estimator.Settings), words, COMMANDS, OPTIONS, SWITCHES)
    command = parsed.command or ("validate" if parsed.valid_only else "train")
    given = {"config": parsed.config, "command_line": CommandLine(parsed.flags, [sys.argv[0], *words])}
    if parsed.explain:
        flags.explain(Trainer(estimator, **given).config)
        return 0
    if command == "sweep":
        from dtrain.studies.sweep import sweep

        method: Any = partial(sweep, estimator, **given)
    else:
        method = getattr(Trainer(estimator, **given), command.replace("-", "_"))
    options = {name: value for name in OPTIONS if (value := getattr(parsed, f"option_{name}", None)) is not None}
    for name in options.keys() - inspect.signature(method).parameters.keys():
        raise ConfigError(f"--{name} does not apply to the command {command}.")
    result = method(**options)
    if command == "check":
        return 0 if result else FAILURE
    return RESUMABLE if getattr(result, "reason", "") == "time_limit" else 0

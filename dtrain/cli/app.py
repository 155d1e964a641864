"""`dt.main`: an estimator as a program. Nothing else in dtrain parses sys.argv or exits."""

import inspect
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from dtrain.cli import flags
from dtrain.cluster.join import mark_failed
from dtrain.cluster.launch import rank
from dtrain.config.schema import Schema
from dtrain.errors import ConfigError, Error
from dtrain.estimator import Estimator
from dtrain.run.fork_requests import require_fork_folder
from dtrain.run.invocation import CommandLine, Invocation
from dtrain.trainer import Trainer

EXIT_FAILURE = 1
EXIT_USAGE = 2  # a mistake in the settings, the estimator or the input
EXIT_RESUMABLE = 75  # EX_TEMPFAIL: the same command carries the run on

# The subcommands, with their help. Each but sweep calls the Trainer method of that name, with _ for -.
# To add one, write the method, and list it here and its arguments in OPTIONS.
COMMANDS = {
    "train": "Start or resume a run. This is the default.",
    "sweep": "Start, resume or join a study of the settings in the section [sweep].",
    "check": "Test in a dry run that this app resumes exactly, and can learn.",
    "validate": "Score a checkpoint of the run in --model_dir, or without one the model as it is built.",
    "test": "Score it on the test split.",
    "predict": "Write its predictions for the test split, or for --input, as a CSV.",
    "export": "Write its model as ONNX (.onnx), for torch.export (.pt2), as .safetensors, or in the app's own form.",
    "summary": "Print the module tree with shapes, parameters and FLOPs.",
    "profile": "Time a few steps and name the bottleneck.",
    "find-lr": "Suggest a learning rate from a range test.",
    "tune": "Time the settings that affect speed, and write the winners as an ini file.",
}
# Flags that are no settings, with their help. Each is passed to the subcommand's method as the argument of that name.
OPTIONS = {
    "checkpoint": "Which weights to use: best (the default), latest, a step or a path.",
    "input": "What predict reads: a folder of images, a CSV, or a split such as valid.",
    "output": "Where predict, export, profile, find-lr or tune writes.",
    "steps": "How many steps profile times.",
    "trials": "How many points sweep searches for (default: the whole grid), or evolves (default: 8).",
    "jobs": "How many trials sweep runs at once (default: one for each GPU, or for each of up to 4 cores).",
    "prune": "Have sweep stop the worse half of its trials after an eighth, a quarter and a half of their steps.",
    "evolve": "Have sweep train a population, whose worse half goes on from the best, changed, after each round.",
    "evolve_rounds": "Into how many rounds --evolve divides the steps (default: 8).",
    "keep_trials": "Have sweep still rank the trials from before the last edit of the code.",
}
SWITCHES = ("prune", "evolve", "keep_trials")  # the OPTIONS that take no value


def main(estimator: type[Estimator], argv: Sequence[str] | None = None) -> NoReturn:
    """Run an estimator as a program, with the subcommand and the settings that the command line gives.

    Exits with 0 when done or stopped by a command, 2 for a mistake, 75 when the run can go on, and 1 on failure.
    """
    try:
        status = _run(estimator, list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        status = EXIT_RESUMABLE
    except Error as error:
        mark_failed()
        if rank():
            time.sleep(1)  # if the chief has the same error, the launcher ends this rank before it repeats it
        label = f"error on rank {rank()}" if rank() else "error"
        print(f"{label}: {error}", file=sys.stderr, flush=True)
        status = EXIT_USAGE if isinstance(error, ConfigError) else EXIT_FAILURE
    sys.exit(status)


def _run(estimator: type[Estimator], argv: list[str]) -> int:
    """Run the subcommand, and return the exit status."""
    parsed = flags.parse(Schema(estimator.Settings), argv, COMMANDS, OPTIONS, SWITCHES)
    command = parsed.command or ("validate" if parsed.valid_only else "train")
    command_line = CommandLine(parsed.flags, [sys.argv[0], *argv], Invocation.of_process(argv))
    config_arguments = {"config": parsed.config, "command_line": command_line}
    if parsed.explain:
        flags.explain(Trainer(estimator, **config_arguments).config)
        return 0
    if command == "sweep":
        from dtrain.studies.sweep import sweep

        method: Any = partial(sweep, estimator, **config_arguments)
    else:
        trainer = Trainer(estimator, **config_arguments)
        require_fork_folder(trainer.config)
        method = getattr(trainer, command.replace("-", "_"))
    options = flags.given_options(parsed, OPTIONS)
    unexpected = options.keys() - inspect.signature(method).parameters.keys()
    if unexpected:
        raise ConfigError(f"--{next(iter(unexpected))} does not apply to the command {command}.")
    result = method(**options)
    if command == "check":
        return 0 if result else EXIT_FAILURE
    return EXIT_RESUMABLE if getattr(result, "reason", "") == "time_limit" else 0

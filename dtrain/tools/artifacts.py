"""Public functions for an app's own exports: finding a checkpoint, reading its weights, and writing a file safely."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from dtrain.config.paths import local_path, run_path
from dtrain.errors import ConfigError
from dtrain.remote.working_copy import fetch
from dtrain.storage import checkpoints, remote_runs
from dtrain.tools.output import drafted_anew


def find_checkpoint(run_dir: str | PathLike[str], checkpoint: str | int = "best") -> Path:
    """Return the folder of one of a run's checkpoints: "best", "latest" or that of a step.

    In a run without validation, the best is the latest. Raises `dt.ConfigError` if the run has no such checkpoint.
    Of a run in object storage, it is fetched to the working copy.
    """
    folder = run_path(run_dir)
    remote_runs.refresh(folder, journal=False)
    path = checkpoints.choose(folder, checkpoint)
    fetch(path)
    return path


def read_weights(checkpoint: str | PathLike[str]) -> dict[str, Any]:
    """Read the model's state dict from a checkpoint's folder, as `dt.find_checkpoint` returns it.

    The tensors are on the CPU, and whole even if the run is sharded. No model is built and no other rank takes part,
    so a hook may call it. Raises `dt.ConfigError` if the checkpoint is missing or damaged.
    """
    folder = local_path(checkpoint, "checkpoint")
    try:
        return dict(checkpoints.read(folder, ["model"])["model"]["model_state_dict"])
    except ValueError as error:
        raise ConfigError(f"Cannot load the checkpoint {folder}: {error}.") from None


@contextmanager
def atomic_output(output: str | PathLike[str]) -> Iterator[Path]:
    """Write a new file or folder so that it appears whole or not at all: `with dt.atomic_output(path) as draft:`.

    Write to the temporary path `draft`, which is moved to `output` if the block ends without an error. Raises
    `dt.ConfigError` if `output` exists.
    """
    with drafted_anew(local_path(output, "output")) as draft:
        yield draft

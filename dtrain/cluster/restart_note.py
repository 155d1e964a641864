"""A text that a worker leaves for the one that takes its place when the launcher restarts the program.

It lasts as long as the launcher does on this host, so another job never reads it, whatever that is named.
"""

import os
from pathlib import Path

from dtrain.cluster import launch
from dtrain.utils.files import explain_write_errors, replace_file

VARIABLE = "DTRAIN_NOTES"  # a worker of an elastic horovodrun passes it on as it restarts itself


def read() -> str:
    """The text that this worker or its predecessor last wrote, or "" if there is none."""
    if file := _torchrun_file():
        return file.read_text() if file.exists() else ""
    if launch.is_elastic_horovod():
        return os.environ.get(VARIABLE, "")
    return ""


def write(text: str) -> None:
    """Replace the text. This does nothing under a launcher that restarts no workers."""
    if file := _torchrun_file():
        with explain_write_errors(file.parent):
            replace_file(file, text.encode())
    elif launch.is_elastic_horovod():
        os.environ[VARIABLE] = text


def _torchrun_file() -> Path | None:
    """This worker's file in torchrun's log folder, if there is such a folder.

    Each torchrun makes a new one, and names FOLDER/attempt_N/LOCAL_RANK/error.json to its workers.
    """
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", os.devnull)
    if launch.detect_launch().launcher != "torchrun" or error_file in ("", os.devnull):
        return None
    return Path(error_file).parents[2] / f"dtrain-{launch.local_rank()}.json"

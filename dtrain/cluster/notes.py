"""A text that a worker leaves for the one that takes its place when the launcher restarts the program.

It lasts as long as the launcher does on this host, so another job never reads it, whatever that is named.
"""

import os
from pathlib import Path

from dtrain.cluster import launch
from dtrain.utils.files import replace_file, writing

VARIABLE = "DTRAIN_NOTES"  # a worker of horovodrun hands it on as it restarts itself


def read() -> str:
    if file := _file():
        return file.read_text() if file.exists() else ""
    return os.environ.get(VARIABLE, "") if launch.is_elastic_horovod() else ""


def write(text: str) -> None:
    if file := _file():
        with writing(file.parent):
            replace_file(file, text.encode())
    elif launch.is_elastic_horovod():
        os.environ[VARIABLE] = text


def _file() -> Path | None:
    """Each torchrun makes a log folder of its own, and names FOLDER/attempt_N/LOCAL_RANK/error.json to its workers."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", os.devnull)
    if launch.launch().launcher != "torchrun" or error_file in ("", os.devnull):
        return None
    return Path(error_file).parents[2] / f"dtrain-{launch.local_rank()}.json"

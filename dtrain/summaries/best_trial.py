"""The first line of a study's best.ini, which marks the file as dtrain's and names the winning trial."""

import re
from pathlib import Path

BEST_INI = "best.ini"
HEADER = "# The best settings of a dtrain study"


def first_line(score: str, trial: Path) -> str:
    """The comment that best.ini begins with, which `best_trial` reads back."""
    return f"{HEADER}: {score}, as in {trial.name}\n"


def best_trial(folder: Path | None) -> Path | None:
    """The run folder of the winning trial, if `folder` is a study that has one."""
    if not (folder and (folder / BEST_INI).is_file()):
        return None
    found = re.match(f"{HEADER}: .*?, as in (.+)", (folder / BEST_INI).read_text("utf-8", "replace"))
    return folder / found[1] if found else None

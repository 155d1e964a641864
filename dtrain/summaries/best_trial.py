"""The first line of a study's best.ini, which marks the file as dtrain's and names the winning trial."""

import re
from pathlib import Path

BEST = "best.ini"
HEADER = "# The best settings of a dtrain study"


def first_line(score: str, trial: Path) -> str:
    return f"{HEADER}: {score}, as in {trial.name}\n"


def best_trial(folder: Path) -> Path | None:
    """Its run folder, if `folder` is a study that has a winner."""
    content = (folder / BEST).read_text("utf-8", "replace") if (folder / BEST).is_file() else ""
    found = re.match(f"{HEADER}: .*?, as in (.+)", content)
    return folder / found[1] if found else None

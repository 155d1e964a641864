"""An app in a process of its own that waits, paused, to be forked; and a shell in which nothing is activated."""

import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from pydantic_core import from_json

from dtrain.config.paths import run_path
from dtrain.link.folders import status_of
from support.commands import launcher
from support.waiting import wait_for

PAUSE_STEP = 12  # the end of an epoch, where several ranks hold a sync point too
LAST_STEP = 24
APP = f"""
import argparse
from pathlib import Path
from typing import Literal
import dtrain as dt
from support.estimators import Noisy, points

class PauseParent(dt.Hook):
    def post_step(self, trainer):
        if trainer.phase == "train" and trainer.step == {PAUSE_STEP} and Path("hold").exists():
            trainer.command("pause")
        if trainer.phase == "train" and trainer.step == {LAST_STEP} - 1 and Path("hold forks").exists():
            trainer.command("pause")

    def state_dict(self):
        return {{}}

class App(Noisy):
    class Settings(Noisy.Settings):
        max_steps: int = {LAST_STEP}
        noise: float = dt.setting(0.1, "How much the inputs are blurred.", ge=0, le=2, live=True)
        style: Literal["plain", "bold"] = dt.setting("plain", "How the app behaves.", live=True)
        flavour: str = dt.setting("sweet", "A word that the app reads.")
        table: Path | None = None
        api_key: str = ""

    def build_model(self):
        if self.ctx.flavour == "sour":
            raise RuntimeError("no sour models")
        return super().build_model()

    def build_hooks(self):
        return [PauseParent()]

parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
parser.add_argument("--own", required=True)
dt.main(App, parser.parse_known_args()[1])
"""
MIX_APP = APP.replace(
    "    def build_hooks(",
    """    def build_data(self):
        return dt.data.Data(dt.data.Mix({"web": points(40), "books": points(20, 2)}, [3, 1]), points(21, 1))

    def build_hooks(""",
)


@contextmanager
def paused_app(project, *flags, under="", script=APP, run="runs/a"):
    """The process of the app, paused at PAUSE_STEP of project/runs/a. It and its forks end with the block."""
    project.mkdir(parents=True, exist_ok=True)
    (project / "app.py").write_text(script)
    (project / "hold").touch()
    command = [*launcher(under, 2), "app.py", "--own", "1", "--model_dir", "runs/a", *flags]
    with (
        (project / "terminal.txt").open("w") as terminal,
        subprocess.Popen(command, cwd=project, stdout=terminal, stderr=terminal) as process,
    ):
        try:
            process.folder = project / run_path(run)
            process.project = project
            process.printed = (project / "terminal.txt").read_text
            wait_for(lambda: status_of(process.folder)["state"] == "paused" or process.poll() is not None)
            assert process.poll() is None, process.printed()
            (project / "hold").unlink()
            yield process
        finally:
            for child in _family_of(process):
                with suppress(psutil.Error):
                    child.kill()


def _family_of(process):
    """The app and all that it has started. A fork that has outlived it is named by its lock."""
    family = []
    holders = (
        from_json(lock.read_bytes() or b'{"dtrain": null}')["dtrain"] for lock in process.folder.parent.glob("*/.lock")
    )
    live = [holder[1] for holder in holders if holder]
    for pid in (process.pid, *live):
        with suppress(psutil.Error):
            member = psutil.Process(pid)
            if member.cwd() == str(process.project):
                family += [member, *member.children(recursive=True)]
    return family


def in_fresh_shell(command, **variables):
    """Run a command from another folder, with none of this environment's variables, and return what it prints."""
    environment = {"PATH": os.defpath, "HOME": str(Path.home()), "OMP_NUM_THREADS": "1", **variables}
    done = subprocess.run(command, shell=True, cwd="/", env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout

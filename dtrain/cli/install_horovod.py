"""`dtrain install-horovod`: build Horovod for the installed torch, install it, and check it with two ranks."""

import argparse
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from dtrain.cli.horovod_recipe import RELEASE, SHA256, HorovodRecipe, require_tools
from dtrain.errors import ConfigError, Error
from dtrain.utils.files import cache_folder

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input"]
# The build must see the installed torch, so pip cannot isolate it and fetch these itself.
BUILD_REQUIRES = ["setuptools>=70.1", "packaging", "cloudpickle", "psutil", "pyyaml", "cffi"]
EPILOG = """Horovod's own build variables are passed on, for example:
  HOROVOD_WITHOUT_MPI=1         leave MPI out; it is built wherever mpicxx works
  HOROVOD_GPU_OPERATIONS=NCCL   build for GPUs; without a HOROVOD_GPU* variable the build is for CPUs only
  HOROVOD_CMAKE=PATH            the CMake to use

Wheels are kept in dtrain/horovod under $XDG_CACHE_HOME or ~/.cache."""
CHECK_SCRIPT = """
import importlib, torch
hvd = importlib.import_module("horovod.torch")
hvd.init()
total = hvd.allreduce(torch.tensor(hvd.rank() + 1.0), op=hvd.Sum).item()
assert total == 3, f"1 + 2 gave {total}"
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EPILOG


def run(args: argparse.Namespace) -> None:
    install()


def install() -> None:
    """Leave a working Horovod in this interpreter's environment, doing only the steps that are still needed."""
    recipe = HorovodRecipe()
    if _installed_version("horovod") == recipe.version:
        print(f"{recipe} is already installed.")
        return
    if not _installed_version("pip"):  # looking for its module would switch setuptools' distutils off
        raise ConfigError(f"Installing Horovod needs pip. Run: {sys.executable} -m ensurepip")

    cache = cache_folder("horovod") / recipe.label
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        wheel = next(cache.glob("*.whl"), None) or build(recipe, cache)
        print(f"Installing {wheel}", flush=True)
        # horovodrun imports distutils, which only setuptools provides from Python 3.12 on.
        _run(
            [*PIP, "install", str(wheel), "setuptools"], "pip could not install the wheel. If it is damaged, delete it."
        )
        try:
            check(recipe)
        except BaseException:
            # The next call takes an installed build for a working one.
            subprocess.run([*PIP, "uninstall", "--yes", "horovod"], capture_output=True)
            raise
    print(f"{recipe} is installed.")


def build(recipe: HorovodRecipe, cache: Path) -> Path:
    """Build a wheel and return its path in `cache`, where it appears whole or not at all."""
    require_tools()
    with tempfile.TemporaryDirectory(prefix="dtrain-horovod-") as temporary:
        folder = Path(temporary)
        print(f"Fetching Horovod {RELEASE}", flush=True)
        shutil.unpack_archive(fetch(folder), folder)
        source = folder / f"horovod-{RELEASE}"
        recipe.patch(source)
        _run([*PIP, "install", *BUILD_REQUIRES], "pip could not install what Horovod's build needs.")
        print(f"Building {recipe}. This takes a few minutes; the log is {cache / 'build.log'}", flush=True)
        _compile(source, recipe.environment(), cache / "build.log")
        wheel = next(source.glob("*.whl"))
        return Path(shutil.copyfile(wheel, cache / "partial")).rename(cache / wheel.name)


def fetch(folder: Path) -> Path:
    """Download the release into `folder` from pip's package index, and verify it."""
    # pip runs the archive's setup.py as part of a download. Given the hash, it verifies the archive before that.
    requirements = folder / "requirements.txt"
    requirements.write_text(f"horovod=={RELEASE} --hash=sha256:{SHA256}\n")
    _run(
        [*PIP, "download", "--no-deps", "--no-binary=horovod", "--require-hashes", f"-r{requirements}", f"-d{folder}"],
        f"pip could not fetch Horovod {RELEASE} with SHA-256 {SHA256}. Check pip's index (pip config list), or "
        f"set PIP_FIND_LINKS to a folder that holds horovod-{RELEASE}.tar.gz.",
    )
    return folder / f"horovod-{RELEASE}.tar.gz"


def check(recipe: HorovodRecipe) -> None:
    """Have two ranks add up their numbers, over each transport that was built."""
    launch = [sys.executable, "-m", "horovod.runner.launch", "-np", "2", "-H", "localhost:2"]
    for name, built in [("Gloo", recipe.gloo), ("MPI", recipe.mpi)]:
        if built:
            print(f"Checking two ranks over {name}", flush=True)
            _run(
                [*launch, f"--{name.lower()}", sys.executable, "-c", CHECK_SCRIPT],
                f"Two ranks could not all-reduce over {name}, so Horovod was uninstalled again. "
                f"To do without {name}, set HOROVOD_WITHOUT_{name.upper()}=1.",
            )


def _compile(source: Path, environment: dict[str, str], log: Path) -> None:
    """Leave a wheel in `source`, turning make's percentages into a bar, or into lines where there is no terminal."""
    command = [*PIP, "wheel", "--verbose", "--no-deps", "--no-build-isolation", "--use-pep517", "."]
    with (
        log.open("wb", buffering=0) as file,
        Progress(BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), transient=True) as progress,
        subprocess.Popen(command, cwd=source, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as pip,
    ):
        bar = progress.add_task("build")
        shown_percent = 0
        for line in pip.stdout or ():
            file.write(line)
            match = re.match(rb"\s*\[ *(\d+)%\]", line)
            percent = int(match[1]) if match else 0
            if percent > shown_percent:
                if percent // 10 > shown_percent // 10 and not progress.console.is_terminal:
                    print(f"  {percent}%", flush=True)
                progress.update(bar, completed=percent)
                shown_percent = percent
    if pip.returncode:
        # pip ends with a long traceback of its own; the cause is the first complaint of CMake or the compiler.
        text = log.read_text(errors="replace")
        cause = re.search(r"^.*(CMake Error|error:).*(\n.*){0,7}", text, re.MULTILINE)
        raise Error(f"Horovod's build failed. The whole log is {log}\n{cause[0] if cause else _tail(text)}")


def _installed_version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def _run(command: list[str], failure: str) -> None:
    """Run a command quietly. If it fails, raise Error with the message `failure` and the end of its output."""
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if result.returncode:
        raise Error(f"{failure}\n{_tail(result.stdout)}")


def _tail(text: str) -> str:
    return "\n".join(text.splitlines()[-20:])

"""What a start was made with: its command, code, packages and machine."""

import hashlib
import platform
import socket
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from dtrain import log
from dtrain.config import secrets

GIT_SECONDS = 2.0  # after which a repository counts as too slow to ask


def describe(
    estimator: type, device: torch.device, words: Sequence[str] | None, hidden: Collection[str]
) -> dict[str, Any]:
    """`words` are the command line's, where dtrain has parsed it. `hidden` are the run's secrets."""
    source = _source(estimator)
    return {
        "command": [log.masked(word) for word in secrets.masked_words(words or sys.argv, hidden)],
        "source": source and {"file": str(source), "digest": _digest(source.read_bytes())},
        "git": _git(source.parent if source else Path()),
        "packages": {"python": platform.python_version(), **dict(sorted(_versions()))},
        "machine": {
            "host": socket.gethostname(),
            "system": f"{platform.system()} {platform.release()}",
            "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {psutil.cpu_count()} cores",
            "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
            "gpu": f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"
            if device.type == "cuda"
            else None,
        },
    }


def _source(estimator: type) -> Path | None:
    """The file of the user's estimator, or for `dt.fit` that of the program. A notebook has none."""
    module = "__main__" if estimator.__module__.startswith("dtrain.") else estimator.__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file).absolute() if file and Path(file).is_file() else None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _git(folder: Path) -> dict[str, Any] | None:
    """None outside a repository. It is dirty if a tracked file differs from the commit."""

    def git(*words: str) -> bytes:
        command = ["git", "--no-optional-locks", "-C", str(folder), *words]
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=GIT_SECONDS
        ).stdout

    with suppress(OSError, subprocess.SubprocessError):
        commit, changes = git("rev-parse", "HEAD"), git("diff", "--no-ext-diff", "--no-textconv", "HEAD", "--")
        return {
            "commit": commit.decode().strip(),
            "dirty": bool(changes),
            "diff": _digest(changes) if changes else None,
        }
    return None


def _versions() -> Iterator[tuple[str, str]]:
    """Of the packages that have been imported, which takes no look at the disk."""
    for name, module in list(sys.modules.items()):
        public = "." not in name and not name.startswith("_") and name not in sys.stdlib_module_names
        if public and isinstance(version := getattr(module, "__dict__", {}).get("__version__"), str):
            yield name, str(version)


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """In words. What only one of the two starts has recorded is no change."""
    found = []
    if (then := old.get("git")) and (now := new["git"]):
        if then["commit"] != now["commit"]:
            found.append(f"the git commit, from {then['commit'][:9]} to {now['commit'][:9]}")
        elif then["diff"] != now["diff"]:
            found.append("the uncommitted changes")
    if (then := old.get("source")) and (now := new["source"]) and then["digest"] != now["digest"]:
        found.append(Path(now["file"]).name)
    for part in ("packages", "machine"):
        then, now = old.get(part, {}), new[part]
        found += [f"{key}, from {then[key]} to {now[key]}" for key in now if then.get(key, now[key]) != now[key]]
    return found

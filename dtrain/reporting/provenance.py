"""A start's provenance: its command, code, packages and machine."""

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
from dtrain.cluster.devices import device_name
from dtrain.config import secrets

GIT_TIMEOUT_SECONDS = 2.0  # after which a repository counts as too slow to ask


def describe(
    estimator: type, device: torch.device, argv: Sequence[str] | None, secret_values: Collection[str]
) -> dict[str, Any]:
    """The provenance to store of this start, with secrets masked. `argv` is given if dtrain has parsed it."""
    source = _source_file(estimator)
    return {
        "command": [log.masked(word) for word in secrets.mask_argv(argv or sys.argv, secret_values)],
        "source": source and {"file": str(source), "digest": _digest(source.read_bytes())},
        "git": _describe_git(source.parent if source else Path()),
        "packages": {"python": platform.python_version(), **dict(sorted(_package_versions()))},
        "machine": _describe_machine(device),
    }


def _describe_machine(device: torch.device) -> dict[str, str | None]:
    return {
        "host": socket.gethostname(),
        "system": f"{platform.system()} {platform.release()}",
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {psutil.cpu_count()} cores",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "gpu": None if device.type == "cpu" else _describe_accelerator(device),
    }


def _describe_accelerator(device: torch.device) -> str:
    toolkit = getattr(torch.version, device.type, None)
    return device_name(device) + (f", {device.type.upper()} {toolkit}" if toolkit else "")


def _source_file(estimator: type) -> Path | None:
    """The file of the user's estimator, or for `dt.fit` that of the program. A notebook has none."""
    module = "__main__" if estimator.__module__.startswith("dtrain.") else estimator.__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file).absolute() if file and Path(file).is_file() else None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _describe_git(folder: Path) -> dict[str, Any] | None:
    """The commit and a digest of the changes to tracked files, or None outside a repository."""

    def git(*arguments: str) -> bytes:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=GIT_TIMEOUT_SECONDS
        ).stdout

    with suppress(OSError, subprocess.SubprocessError):
        commit = git("rev-parse", "HEAD")
        diff = git("diff", "--no-ext-diff", "--no-textconv", "HEAD", "--")
        return {
            "commit": commit.decode().strip(),
            "dirty": bool(diff),
            "diff": _digest(diff) if diff else None,
        }
    return None


def _package_versions() -> Iterator[tuple[str, str]]:
    """The name and version of each package that has been imported. Nothing is read from the disk."""
    for name, module in list(sys.modules.items()):
        if "." in name or name.startswith("_") or name in sys.stdlib_module_names:
            continue
        version = getattr(module, "__dict__", {}).get("__version__")
        if isinstance(version, str):
            yield name, str(version)


def describe_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A phrase for each difference between two starts' provenance. What only one has recorded is no difference."""
    phrases = []
    if (old_git := old.get("git")) and (new_git := new["git"]):
        if old_git["commit"] != new_git["commit"]:
            phrases.append(f"the git commit, from {old_git['commit'][:9]} to {new_git['commit'][:9]}")
        elif old_git["diff"] != new_git["diff"]:
            phrases.append("the uncommitted changes")
    if old.get("source") and new["source"] and old["source"]["digest"] != new["source"]["digest"]:
        phrases.append(Path(new["source"]["file"]).name)
    for section in ("packages", "machine"):
        for key, new_value in new[section].items():
            old_value = old.get(section, {}).get(key, new_value)
            if old_value != new_value:
                phrases.append(f"{key}, from {old_value} to {new_value}")
    return phrases

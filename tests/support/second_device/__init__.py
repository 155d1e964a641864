"""An accelerator named `sim` that needs no GPU. `pytest --device sim` runs the tests on it.

The CPU's kernels do its work. But like a GPU it refuses mixed devices, has its own generator and autocast, and runs out
of memory. It also counts the reads by the host. Ranks can sum and broadcast its tensors, over Gloo.

Its limits: it has no sparse tensors, compiler or graphs, and cannot be sharded. Its streams never overlap, so it
shows no race, and nothing of speed.
"""

import fcntl
import hashlib
import os
import subprocess
import sys
from contextlib import contextmanager
from importlib import metadata, util
from pathlib import Path

SOURCE = Path(__file__).with_name("sim.cpp")


def install():
    """Have torch load the device as it is imported, in this process and in those that it starts."""
    assert "torch" not in sys.modules
    folder = build_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "sim.so").exists():
            _build(folder)
    os.environ["USE_HUB_KERNELS"] = "0"  # transformers' kernels refuse a device that they do not know
    sys.path.append(str(folder))
    os.environ["PYTHONPATH"] += os.pathsep + str(folder)


def build_folder():
    version = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]
    return Path.home() / ".cache/dtrain-tests" / f"sim-{version}-torch-{metadata.version('torch')}"


def _build(folder):
    """Compile the device, and declare it as a vendor's package would, by an entry point."""
    package = folder / "sim-0.dist-info"
    package.mkdir(exist_ok=True)
    (package / "METADATA").write_text("Name: sim\nVersion: 0\n")
    (package / "entry_points.txt").write_text(f"[torch.backends]\nsim = {__name__}.backend:register\n")
    torch = Path(util.find_spec("torch").origin).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib", "-ltorch_cpu", "-lc10"]
    subprocess.run(["g++", SOURCE, "-o", folder / "draft.so", *flags], check=True)
    (folder / "draft.so").rename(folder / "sim.so")


def host_reads():
    """How often the host has read from the device, or waited for it."""
    import torch

    return torch.ops.sim.host_reads()


@contextmanager
def free_memory(free_bytes):
    """Leave only so much memory, on top of what is in use."""
    import gc

    import torch

    gc.collect()
    before = torch.ops.sim.set_capacity(torch.accelerator.memory_allocated() + int(free_bytes))
    try:
        yield
    finally:
        torch.ops.sim.set_capacity(before)


def peak_memory(function):
    """The most bytes that a call holds on the device at once."""
    import gc

    import torch

    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    function()
    return torch.accelerator.max_memory_allocated() - before

"""What the launcher's environment says of this process. Reading it starts nothing."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    launcher: str
    rank: int
    size: int


# In order of priority, because torchrun and horovodrun may themselves run under srun.
_VARIABLES = [
    ("horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE"),
    ("torchrun", "RANK", "WORLD_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpirun", "MPI_LOCALRANKID", "PMI_SIZE"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


def launch() -> Launch:
    for launcher, rank_name, size_name in _VARIABLES:
        if rank_name in os.environ and size_name in os.environ:
            rank_name = "PMI_RANK" if size_name == "PMI_SIZE" else rank_name
            return Launch(launcher, int(os.environ[rank_name]), int(os.environ[size_name]))
    return Launch("", 0, 1)


def rank() -> int:
    """This process's number, from 0."""
    return launch().rank


def size() -> int:
    """How many processes train together."""
    return launch().size


def is_chief() -> bool:
    """Whether this is the one process that writes the run folder."""
    return rank() == 0


def job() -> str:
    """A name for the launcher's job that stays the same when the launcher restarts it, or "" without one."""
    if slurm := os.environ.get("SLURM_JOB_ID"):
        return f"slurm {slurm}"
    if run_id := os.environ.get("TORCHELASTIC_RUN_ID"):
        return f"torchrun {os.getppid() if run_id == 'none' else run_id}"
    return ""


def is_restart() -> bool:
    return any(os.environ.get(name, "0") != "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))


def local_rank() -> int:
    """This process's number among those that the launcher has started on this host."""
    names = ("HOROVOD_LOCAL_RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def leave() -> None:
    """From now on this process trains alone, whatever started it."""
    for _, rank_name, _ in _VARIABLES:
        os.environ.pop(rank_name, None)

"""What the launcher's environment says of this process. Reading it starts nothing."""

import os
from contextlib import suppress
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
        if rank_name in os.environ and size_name in os.environ and not (launcher == "srun" and _typed_at_a_prompt()):
            rank_name = "PMI_RANK" if size_name == "PMI_SIZE" else rank_name
            return Launch(launcher, int(os.environ[rank_name]), int(os.environ[size_name]))
    return Launch("", 0, 1)


def _typed_at_a_prompt() -> bool:
    """In `srun -n4 --pty bash` a command inherits the variables of four tasks, and runs alone.

    Such a shell has a terminal, and gives each command a process group. The tasks of an srun typed there have none.
    """
    with suppress(KeyError, OSError):
        if "SLURM_PTY_PORT" in os.environ and os.getpgid(int(os.environ["SLURM_TASK_PID"])) != os.getpgrp():
            os.close(os.open("/dev/tty", os.O_RDONLY))
            return True
    return False


def rank() -> int:
    """This process's number, from 0."""
    return launch().rank


def size() -> int:
    """How many processes train together."""
    return launch().size


def is_chief() -> bool:
    """Whether this is the one process that writes the run folder."""
    return rank() == 0


def slurm_job() -> str:
    """The id of the Slurm job, which a requeue keeps, or "" outside one."""
    return os.environ.get("SLURM_JOB_ID", "")


def is_requeued() -> bool:
    return bool(slurm_job()) and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def is_elastic_horovod() -> bool:
    return launch().launcher == "horovodrun" and os.environ.get("HOROVOD_ELASTIC") == "1"


def local_rank() -> int:
    """This process's number among those that the launcher has started on this host."""
    names = ("HOROVOD_LOCAL_RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def leave() -> None:
    """From now on this process trains alone, whatever started it."""
    for _, rank_name, _ in _VARIABLES:
        os.environ.pop(rank_name, None)

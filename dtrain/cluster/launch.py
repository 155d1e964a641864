"""The rank and job of this process, read from the launcher's environment variables. Nothing is started."""

import os
from contextlib import suppress
from typing import NamedTuple


class Launch(NamedTuple):
    """How this process was started. `launcher` is "" if it runs alone."""

    launcher: str
    rank: int
    size: int

    @property
    def is_external(self) -> bool:
        """Whether a launcher stands between this process and the user. The chief of `nproc` has none."""
        return self.launcher not in ("", "nproc")


NPROC_VARIABLE = "DTRAIN_NPROC"  # the number of ranks, in those that the setting `nproc` has brought together

# In order of priority, because torchrun and horovodrun may themselves run under srun.
_VARIABLES = [  # the launcher, a variable that it sets for each rank, and the one with the number of ranks
    ("nproc", "RANK", NPROC_VARIABLE),
    ("horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE"),
    ("torchrun", "RANK", "WORLD_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpirun", "MPI_LOCALRANKID", "PMI_SIZE"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


def detect_launch() -> Launch:
    """Read the launcher, the rank and the number of ranks from the environment."""
    for launcher, rank_variable, size_variable in _VARIABLES:
        if rank_variable not in os.environ or size_variable not in os.environ:
            continue
        if launcher == "srun" and _is_interactive_srun_command():
            continue
        if size_variable == "PMI_SIZE":  # MPI_LOCALRANKID identifies the launcher, but counts within one host
            rank_variable = "PMI_RANK"
        return Launch(launcher, int(os.environ[rank_variable]), int(os.environ[size_variable]))
    return Launch("", 0, 1)


def _is_interactive_srun_command() -> bool:
    """Whether this process was typed at the prompt of a shell that srun started.

    In `srun -n4 --pty bash` a command inherits the variables of four tasks, and runs alone. Such a shell has a
    terminal, and gives each command a process group. The tasks of an srun typed there have none.
    """
    with suppress(KeyError, OSError):
        if "SLURM_PTY_PORT" in os.environ and os.getpgid(int(os.environ["SLURM_TASK_PID"])) != os.getpgrp():
            os.close(os.open("/dev/tty", os.O_RDONLY))
            return True
    return False


def rank() -> int:
    """The number of this process, from 0."""
    return detect_launch().rank


def size() -> int:
    """How many processes train together."""
    return detect_launch().size


def is_chief() -> bool:
    """Whether this is the one process that writes the run folder."""
    return rank() == 0


def slurm_job() -> str:
    """The id of the Slurm job, which a requeue keeps, or "" outside one."""
    return os.environ.get("SLURM_JOB_ID", "")


def is_requeued() -> bool:
    """Whether Slurm has started this job before."""
    return bool(slurm_job()) and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def is_elastic_horovod() -> bool:
    return detect_launch().launcher == "horovodrun" and os.environ.get("HOROVOD_ELASTIC") == "1"


def local_rank() -> int:
    """The number of this process among those that the launcher has started on this host."""
    names = ("HOROVOD_LOCAL_RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def forget_launcher() -> None:
    """Remove the launcher's rank variables, so that this process trains alone from now on."""
    for _, rank_variable, _ in _VARIABLES:
        os.environ.pop(rank_variable, None)

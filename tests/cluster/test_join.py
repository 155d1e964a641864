"""Choosing the back end from the launcher's environment."""

import os
import sys
from pathlib import Path

import pytest
from support.commands import exit_status
from support.estimators import Plain

import dtrain as dt

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ("HOROVOD_RANK=0 HOROVOD_SIZE=2", "horovodrun needs Horovod.*dtrain install-horovod"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "mpirun needs Horovod"),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=1 PATH=", "Set MASTER_ADDR"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR does not say where to meet"),
    ],
)
def test_a_launcher_that_no_back_end_can_serve_is_an_error_and_never_separate_runs(variables, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "horovod.torch", None)
    monkeypatch.setattr(os, "environ", os.environ | dict(word.split("=") for word in variables.split()))
    with pytest.raises(dt.ConfigError, match=cause):
        dt.train(Plain)
    assert exit_status(Plain) == 2
    assert not Path("runs").exists()

import os
from contextlib import suppress
from pathlib import Path

import pytest

# Tests share the cores with each other and with the processes that they start.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive", OMPI_MCA_mpi_yield_when_idle="1")
# Those may import the tests' helpers.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))

with suppress(ImportError):  # the GPU tests need nothing but pytest
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=100, database=None, suppress_health_check=[*HealthCheck]
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Run folders land in the test's own folder."""
    monkeypatch.chdir(tmp_path)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, only a missing GPU excuses a test."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report

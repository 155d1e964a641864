import gc
import os
import subprocess
import sys
from contextlib import suppress

import pytest
from support import devices
from support.repository import ROOT, has_quick_tests

# Tests share the cores with each other and with the processes that they start.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive", OMPI_MCA_mpi_yield_when_idle="1")
# Those may import the tests' helpers, and the benchmarks' models.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), str(ROOT), os.environ.get("PYTHONPATH")]))

with suppress(ImportError):  # the GPU tests need nothing but pytest
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=100, database=None, suppress_health_check=[*HealthCheck]
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the quick tests")
    parser.addoption("--device", default=devices.DEVICE, help="cpu, sim (the tests' own accelerator), cuda or another")


def pytest_configure(config):
    devices.use(config.getoption("device"))
    if config.getoption("quick"):
        config.option.markexpr = "quick and not medium and not slow"


def pytest_ignore_collect(collection_path, config):
    """A quick run does not load the other files, whose imports would take much of its time."""
    if config.getoption("quick") and collection_path.match("test_*.py") and not has_quick_tests(collection_path):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    """Leave out the tests that are for another device."""
    left_out = {item for item in items if not devices.can_run(item)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """A collection of garbage, as follows each lack of memory, takes a second if it looks through all imports."""
    gc.freeze()


@pytest.fixture(autouse=True)
def quick_tests_start_no_python(request, monkeypatch):
    """Each new Python spends seconds on importing torch."""
    marks = {mark.name for mark in request.node.iter_markers()}
    if marks & {"quick", "medium", "slow"} != {"quick"}:
        return
    start = subprocess.Popen.__init__

    def start_unless_python(process, args, *rest, **options):
        if isinstance(args, list | tuple) and sys.executable in args:
            pytest.fail("A quick test may not start Python. Mark it with @pytest.mark.medium.")
        start(process, args, *rest, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", start_unless_python)


@pytest.fixture(autouse=True)
def steady_steps_read_nothing_back(request):
    """On the second device, this holds for each run of the apps and of the manual's examples."""
    if devices.DEVICE != "sim" or request.path.parent.name not in ("apps", "docs"):
        yield
        return
    from support import steady_steps

    with steady_steps.counting_reads() as reads:
        yield
    assert steady_steps.readers(reads).keys() <= steady_steps.KNOWN_READERS.keys(), steady_steps.readers(reads)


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

"""Against real S3 servers on loopback: moto's, and SeaweedFS."""

import multiprocessing
import os
import random
import shutil
import signal
import threading
from collections import Counter
from pathlib import Path

import pytest
from s3fs import S3FileSystem
from support import spot_machine
from support.estimators import Noisy
from support.run_folders import assert_same, events

import dtrain as dt
from benchmarks import s3
from dtrain.cli.program import main
from dtrain.remote.manifest import OBJECTS, read_newest, stored_parts
from dtrain.remote.store import Store

pytestmark = pytest.mark.slow

KILLS = 50
FAULTS = {"": 900, "error": 30, "cut": 35, "mute": 30, "stall": 4}  # by weight


@pytest.fixture(scope="module", params=["moto", "seaweedfs"])
def server(request, tmp_path_factory):
    if request.param == "seaweedfs" and not shutil.which("weed"):
        pytest.skip("SeaweedFS is missing: see .ci/run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with s3.server(request.param, tmp_path_factory.mktemp(request.param)) as port:
            for name, value in s3.environment(port).items():
                patch.setenv(name, value)
            S3FileSystem.clear_instance_cache()
            yield port
            S3FileSystem.clear_instance_cache()


class Weather:
    """Chooses each request's fault, and kills a process at one of its requests."""

    def __init__(self):
        self.rng = random.Random(0)
        self.counts = Counter()
        self._lock = threading.Lock()
        self._victim = None
        self._is_counting = False

    def doom(self, pid):
        """Some kills come at a request of the start, and the others at one after the first upload."""
        self._is_counting = self.rng.random() < 0.15
        self._requests_left = self.rng.randint(1, 30 if self._is_counting else 60)
        self._victim = pid

    def __call__(self, method, path):
        with self._lock:
            (fault,) = self.rng.choices(list(FAULTS), list(FAULTS.values()))
            self._is_counting |= method == "PUT" and OBJECTS in path
            if self._victim and self._is_counting:
                self._requests_left -= 1
                if not self._requests_left:
                    os.kill(self._victim, signal.SIGKILL)
                    self._victim = None
                    fault = self.rng.choice(["error", "cut", "mute", "stall"])
            self.counts[fault] += 1
            return fault


def objects_in(store):
    return {f"{OBJECTS}/{name}" for name in store.names(OBJECTS)}


@pytest.mark.timeout(1500)
def test_fifty_kills_with_wiped_disks_on_a_faulty_link_end_with_the_unbroken_runs_bits(server):
    url = f"s3://{s3.BUCKET}/killed"
    disk = Path("disk").absolute()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([spot_machine.__name__])
    weather = Weather()
    latest = ""
    with s3.Link(server) as link:
        link.fault = weather
        link.stall_seconds = 2.5  # longer than a machine waits
        for life in range(KILLS + 1):
            is_last = life == KILLS
            shutil.rmtree(disk, ignore_errors=True)
            disk.mkdir()
            process = context.Process(target=spot_machine.live, args=(url, s3.environment(link.port), disk, is_last))
            process.start()
            try:
                if not is_last:
                    weather.doom(process.pid)
                process.join()
            finally:
                process.kill()
            assert process.exitcode == (0 if is_last else -signal.SIGKILL), (disk / "output").read_text()
            assert "damaged" not in ((disk / "output").read_text() if (disk / "output").exists() else "")
            if manifest := read_newest(Store(url)):
                assert {part.key for part in stored_parts(manifest.files)} <= objects_in(Store(url))
                assert manifest.checkpoint >= latest
                latest = manifest.checkpoint

    assert main(["fetch", url, "fetched"]) == 0
    unbroken = dt.train(Noisy, **spot_machine.SETTINGS)
    assert_same("fetched", unbroken)
    assert dt.train(Noisy, model_dir=url).history == unbroken.history
    assert len({start["s"] for start in events("fetched", "start")}) > 10
    assert all(weather.counts[fault] for fault in FAULTS)
    print(weather.counts, [start["s"] for start in events("fetched", "start")])


def test_the_credentials_are_in_no_object_and_no_file(server, machine, capsys):
    dt.train(Noisy, work_dir=f"s3://{s3.BUCKET}/runs", loggers="csv")
    cache = machine("reader")
    assert main(["runs", f"s3://{s3.BUCKET}/runs"]) == 0
    assert f"s3://{s3.BUCKET}/runs/noisy-" in capsys.readouterr().out
    contents = list(S3FileSystem().cat(f"{s3.BUCKET}/runs", recursive=True, on_error="omit").values())
    contents += [file.read_bytes() for file in cache.parent.rglob("*") if file.is_file()]
    assert len(contents) > 30
    assert not any(b"dummy-" in content for content in contents)


@pytest.mark.parametrize("server", ["moto"], indirect=True)
def test_a_studys_workers_send_their_trials(server, machine):
    space = {"lr_initial": [0.01, 0.1]}
    settings = {"model_dir": f"s3://{s3.BUCKET}/study", "max_ep": 1, "jobs": 2}
    first = dt.sweep(Noisy, space, **settings)
    machine("second")
    again = dt.sweep(Noisy, space, **settings)
    assert [row["score"] for row in again.table] == [row["score"] for row in first.table]
    assert [len(events(row["run_dir"], "start")) for row in again.table] == [1, 1]


def test_plain_weights(server):
    local = dt.train(Noisy, max_ep=1)
    s3.client(server).put_object(Bucket=s3.BUCKET, Key="a/w.pt", Body=(local.run_dir / "model_best.pt").read_bytes())
    assert_same(*(dt.train(Noisy, init_from=source) for source in (f"s3://{s3.BUCKET}/a/w.pt", local.run_dir)))


@pytest.mark.parametrize("server", ["moto"], indirect=True)  # SeaweedFS creates any bucket that is written to
def test_a_missing_bucket_is_named(server):
    with pytest.raises(dt.Error, match=r"Cannot write to s3://mistyped/run.*Create the bucket"):
        dt.train(Noisy, model_dir="s3://mistyped/run")

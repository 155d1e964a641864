"""Real faults: a clear message or a recovery, with no good checkpoint lost and no process left."""

import multiprocessing
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from toys import At, Noisy, assert_same, checkpoints, events, exit_status, hooked, launcher, points, status, stop_at

import dtrain as dt
from benchmarks import faults


@pytest.mark.parametrize("name", faults.LAUNCHERS)
def test_a_steered_run_killed_at_random_ends_as_an_unbroken_one(name):
    if name in ("horovodrun", "mpirun"):
        launcher("horovodrun", 2)
    if name == "mpirun" and not shutil.which("mpirun"):
        pytest.skip("needs mpirun")
    assert "the same bits" in faults.trial(name, kills=5 if name == "none" else 2, seed=1)


@contextmanager
def small_disk():
    Path("disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", "disk"], capture_output=True).returncode:
        pytest.skip("needs the right to mount a file system")
    try:
        yield Path("disk")
    finally:
        subprocess.run(["umount", "--lazy", "disk"], check=True)


@pytest.mark.parametrize("room", [0, 4096, 20_000], ids="{} bytes left".format)
def test_a_full_disk(room, capsys):
    def fill(trainer):
        while checkpoints("disk/run") != [6] or not Path("disk/run/optimizer_best.pt").exists():
            pass
        Path("disk/ballast").write_bytes(bytes(shutil.disk_usage("disk").free - room))

    with small_disk():
        assert exit_status(hooked(Noisy, At(11, fill)), "--model_dir=disk/run", "--keep=1") == 1
        error = capsys.readouterr().err
        assert (
            error
            == "error: Cannot write to disk/run: No space left on device. Any earlier checkpoints are untouched.\n"
        )
        assert checkpoints("disk/run") == [6]
        Path("disk/ballast").unlink()
        assert_same(dt.train(Noisy, model_dir="disk/run"), dt.train(Noisy))


def test_a_read_only_run_can_be_validated_but_not_trained():
    with small_disk():
        stopped = dt.train(hooked(Noisy, stop_at(8)), model_dir="disk/run")
        subprocess.run(["mount", "-o", "remount,ro", "disk"], check=True)
        assert dt.Trainer(Noisy, model_dir="disk/run").validate() == stopped.best
        for place in ({"model_dir": "disk/run"}, {"work_dir": "disk"}):
            with pytest.raises(dt.Error, match=r"Cannot write to disk.*Read-only file system"):
                dt.train(Noisy, **place)


def test_a_deleted_run_folder():
    with pytest.raises(dt.Error, match="Cannot write to run: it has been deleted"):
        dt.train(hooked(Noisy, At(2, lambda _: shutil.rmtree("run"))), model_dir="run")


def test_a_torn_last_line_of_the_journal():
    dt.train(hooked(Noisy, stop_at(8)), model_dir="run")
    with Path("run/events.jsonl").open("a") as journal:
        journal.write('{"t":"ack","v":1,"a":"set","key":"lr","val":0.')
    assert_same(dt.train(Noisy, model_dir="run"), dt.train(Noisy))
    assert [message["s"] for message in events("run", "start")] == [0, 8]


def test_a_port_in_use(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert exit_status(Noisy, "--model_dir=run", "--port", taken.getsockname()[1]) == 2
    assert "port" in capsys.readouterr().err
    assert dt.train(Noisy, model_dir="run").state == "finished"


def deadly(sample):
    if Path("die").exists() and multiprocessing.parent_process():
        os.kill(os.getpid(), 9)
    return sample


class Loaded(Noisy):
    def build_data(self):
        return dt.data.Data(list(zip(*points(53), strict=True)), transform=deadly)


def test_a_dead_loader_worker(capsys):
    kill = At(8, lambda _: Path("die").touch())
    assert exit_status(hooked(Loaded, kill), "--model_dir=run", "--num_workers=2", "--max_ep=9") == 1
    Path("die").unlink()
    assert "error: A loader worker died" in capsys.readouterr().err
    assert (status("run")["state"], multiprocessing.active_children()) == ("failed", [])
    steps = checkpoints("run")[-1] + 3
    assert_same(dt.train(Loaded, model_dir="run", max_steps=steps), dt.train(Loaded, max_steps=steps))


def test_a_mistake_found_in_a_loader_worker_is_one_line(capsys):
    def refuse(sample):
        raise dt.ConfigError("cat.jpg is broken.")

    estimator = type("Broken", (Noisy,), {"build_data": lambda _: dt.data.Data(points(9), transform=refuse)})
    assert exit_status(estimator, "--num_workers=1") == 2
    assert capsys.readouterr().err == "error: cat.jpg is broken.\n"

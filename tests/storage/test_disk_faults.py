"""Real faults of the disk: a clear message or a recovery, with no good checkpoint lost."""

import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.commands import exit_status
from support.estimators import Noisy
from support.hooks import At, hooked, stop_at
from support.run_folders import assert_same, checkpoints, events
from support.waiting import wait_for

import dtrain as dt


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
        note = Path("disk/run/checkpoints/step-00000006/next_batch.json")  # the last thing that the writer thread does
        wait_for(lambda: note.exists() and note.read_text())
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

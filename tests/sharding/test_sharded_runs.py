"""Sharded runs under torchrun, against the same runs in one process."""

import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from rich.filesize import decimal
from support.commands import ctl, launcher
from support.hooks import hooked, stop_at
from support.repository import ROOT
from support.run_folders import assert_same, checkpoints, events, weights
from support.scenarios import sharded as scenarios
from support.scenarios.sharded import FROZEN, STEERED
from support.tiny_gpt import Gpt, Text

import dtrain as dt

ON_THREE = ["text", "on_meta", "by_length", "empty_shares", "routed", "gathered"]
OTHERS = ["unbroken", "halfway", "steered", "forked", "frozen", "held", "handed_over", "dry_runs", "rescued", "clamped"]
OTHERS += ["retested"]


def launch(size, folder, *scenes, name="torchrun"):
    command = [*launcher(name, size), ROOT / "tests/support/scenarios/sharded.py", *scenes]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def returned(folder, name, rank=0):
    return json.loads((folder / f"{name}.{rank}.json").read_text())


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """The job's last run is killed, and a second job resumes that and one that a single process began."""
    folder = tmp_path_factory.mktemp("two")
    done = launch(2, folder, *scenarios.EQUAL, *OTHERS, *scenarios.REFUSED, "killed")
    assert "SIGKILL" in done.stdout and (folder / "resumed").exists(), done.stdout[-9000:]
    dt.train(hooked(Text, stop_at(3)), average="ema", model_dir=folder / "moved")
    done = launch(2, folder, "resumed", "moved", "chief_alone")
    assert (folder / "moved.1.json").exists(), done.stdout[-9000:]
    return folder


@pytest.fixture(scope="module")
def three(tmp_path_factory, two):
    shutil.copytree(two / "halfway", (folder := tmp_path_factory.mktemp("three")) / "moved", symlinks=True)
    done = launch(3, folder, *ON_THREE, "moved", "held")
    assert done.returncode == 0, done.stdout[-9000:]
    return folder


@pytest.mark.parametrize(
    ("ranks", "name"),
    [*(("two", n) for n in scenarios.EQUAL), *(pytest.param("three", n, marks=pytest.mark.slow) for n in ON_THREE)],
)
def test_it_gives_the_weights_and_scores_of_one_process(ranks, name, request):
    folder = request.getfixturevalue(ranks)
    with dt.ctx(model_dir="alone"):
        scores = scenarios.equal(name)
    assert_same(folder / name, "alone", 1e-9)
    assert returned(folder, name) == returned(folder, name, 1) == pytest.approx(scores, rel=1e-7)
    assert "sharded in" in (folder / name / "log.txt").read_text()


@pytest.mark.slow
def test_a_rank_holds_its_share_and_a_hook_can_call_the_model(two, three):
    for folder, size in ((two, 2), (three, 3)):
        assert returned(folder, "held") == [*[pytest.approx(1 / size, abs=0.03)] * 3, [1, 4, 13]]


def test_the_monitor_plots_the_norms_of_whole_weights(two):
    (alone,) = events(dt.train(Text, width=60, max_steps=2, **scenarios.MONITORED), "mon")
    assert events(two / "held", "mon")[0]["values"] == pytest.approx(alone["values"], rel=1e-5, abs=1e-9)


def test_a_blocks_edit_of_its_weights_holds_in_bf16(two):
    assert returned(two, "clamped") == pytest.approx(0.05, abs=0.002)


def test_killed_and_resumed_it_has_the_same_bits(two):
    assert "resumed at step" in (two / "resumed/log.txt").read_text()
    assert_same(two / "resumed", two / "unbroken")
    assert returned(two, "resumed") == returned(two, "unbroken")


@pytest.mark.slow
def test_it_resumes_on_other_ranks_or_unsharded_and_takes_over_an_unsharded_run(two, three):
    shutil.copytree(two / "halfway", "alone", symlinks=True)
    dt.train(Text, average="ema", model_dir="alone")
    unbroken = dt.train(Text, average="ema")
    for run in ("alone", three / "moved", two / "moved"):
        assert "resumed at step 3" in Path(run, "log.txt").read_text()
        assert_same(run, unbroken, 1e-9)


def test_a_rollback_undoes_a_change(two):
    assert "rollback" in (two / "steered/events.jsonl").read_text()
    assert_same(two / "steered", dt.train(Text, **STEERED), 1e-9)


def test_forks_first_weights_and_scoring(two):
    with dt.ctx(model_dir="forked"):
        scores = scenarios.forked()
    for name in ("forked", "started"):
        assert_same(two / name, name, 1e-9)
    assert returned(two, "forked") == pytest.approx(scores)


def test_frozen_shards_are_stored_once_and_go_into_a_fork(two, capsys):
    (shared,) = (two / "frozen/checkpoints/frozen").glob("*.shards")
    sizes = [sum(file.stat().st_size for file in path.rglob("*")) for path in (two / "frozen").glob("checkpoints/s*-*")]
    assert len(sizes) > 2 and max(sizes) < sum(file.stat().st_size for file in shared.iterdir()) / 10
    assert ctl(two / "frozen", "checkpoints") == 0
    assert f"They share {decimal(sum(file.stat().st_size for file in shared.iterdir()))} of" in capsys.readouterr().out
    assert_same(two / "frozen_fork", dt.train(Text, **FROZEN | {"max_ep": 5}), 1e-9)


def test_the_users_own_model_comes_back_plain_and_can_be_trained_again(two):
    with dt.ctx(model_dir=None):
        last, best = torch.tensor(scenarios.handed_over(fresh_optimizer=True))
    torch.testing.assert_close(torch.tensor(returned(two, "handed_over")), torch.stack([last, best]))


def test_dry_runs_work_and_an_error_saves_the_last_step(two):
    assert returned(two, "dry_runs") is True and (two / "profile/profile.csv").exists()
    assert returned(two, "rescued") == [2, 3]
    assert_same(two / "rescued", dt.train(Text), 1e-9)


@pytest.mark.parametrize(
    ("name", "words"),
    {
        "fp16": "precision = 'fp16': it cannot be combined with shard",
        "lbfgs": "LBFGS cannot be combined with shard",
        "skipping": "Rank 0 is at the block 2, and rank 1 at the block 0",
        "late_skipping": "Rank 0 is at the end of a pass, and rank 1 at the block 2",
        "late_ending": "rank 0 has called 3 blocks, and rank 1 2",
        "penalised": "a block's weights are whole only in its own forward",
        "assigning": "an assignment to a weight's .data would be lost",
        "hook_assigning": "an assignment to a weight's .data would be lost",
        "inner_backward": "Set shard_blocks = root",
        "stale": "some code still uses one of the old",
        "reentrant": "use_reentrant=False",
        "rprop": "Rprop cannot be combined with shard",
        "reading": "only this rank's rows",
        "saving": "only this rank's rows",
        "indexing": "indexing one gives a copy",
        "coupled": "dividing the batch over ranks",
        "copying": "cannot keep sharded tensors",
        "misnamed": "Did you mean Block?",
        "chief_alone": "Rank 0 is at a call of the model outside step",
    }.items(),
)
def test_what_would_hang_or_go_wrong_is_refused(two, name, words):
    assert words in returned(two, name)


@pytest.mark.slow
def test_horovod_is_refused():
    assert "Horovod cannot shard" in launch(2, ".", "text", name="horovodrun").stdout


def test_the_model_file_is_plain_and_keeps_its_ties(two):
    model = weights(two / "text", "best")
    assert {type(tensor) for tensor in model.values()} == {torch.Tensor}
    assert model["head.weight"].data_ptr() == model["embed.weight"].data_ptr()
    Gpt(10, 0).load_state_dict(model)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("harm", ["bit", "code"])
def test_a_checkpoint_that_is_damaged_or_holds_code_is_passed_over(two, harm, capsys):
    shutil.copytree(two / "halfway", "run", symlinks=True)
    folder = Path("run/checkpoints/step-00000003/weights")
    if harm == "bit":
        content = bytearray((shard := next(folder.glob("__1_*"))).read_bytes())
        content[len(content) // 2] ^= 1
        shard.write_bytes(content)
    else:
        (folder / ".metadata").write_bytes(pickle.dumps(Payload()))
        (folder / "checksums.json").write_text("{}")
    assert checkpoints("run") == [2, 3]
    assert_same(dt.train(Text, schedule=[], model_dir="run"), dt.train(Text, average="ema"), 1e-9)
    assert {"bit": "fails its checksum", "code": "holds code"}[harm] in "".join(capsys.readouterr())
    assert not Path("ran").exists()


def test_the_division_is_tested_again_in_mid_run_and_that_leaves_no_trace(two):
    assert all("after step 4" in returned(two, "retested", rank) for rank in range(2))
    assert_same(two / "retested", two / "untested")
    assert (two / "retested/log.txt").read_text().count("its rehearsal raised AssertionError") == 1

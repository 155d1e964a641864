"""Runs in object storage equal local ones, on whichever machine they go on."""

import json
import shutil
import signal
import threading
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from support.estimators import Noisy, Wide
from support.hooks import At, by_hand, hooked, stop_at
from support.run_folders import assert_same

import dtrain as dt
from dtrain.config.paths import run_path
from dtrain.link.folders import status_of
from dtrain.remote import lease, mirror, store
from dtrain.remote.manifest import OBJECTS, read_newest, stored_parts
from dtrain.storage.checkpoints import read_tree
from dtrain.storage.retention import reasons_to_keep

pytestmark = pytest.mark.quick

URL = "memory://bucket/run"


def stored(url=URL):
    return read_newest(store.Store(url))


def stored_checkpoints(url=URL):
    return sorted({name.split("/")[1] for name in stored(url).files if name.startswith("checkpoints/step-")})


def names_read(traffic, url=URL):
    keys = {key for key, _ in traffic["read"]}
    return {name for name, entry in stored(url).files.items() if any(part.key in keys for part in entry.parts)}


@pytest.fixture
def link(monkeypatch):
    """An event: while it is cleared, every write fails."""
    up = threading.Event()
    up.set()
    pipe_file = MemoryFileSystem.pipe_file

    def pipe_if_up(*args):
        if not up.is_set():
            raise ConnectionError("no route to host")
        return pipe_file(*args)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", pipe_if_up)
    monkeypatch.setattr(store, "RETRY_SECONDS", 0.005)
    return up


def test_a_bare_machine_resumes_to_the_same_bits_and_fetches_one_checkpoint(machine, traffic):
    dt.train(hooked(Noisy, stop_at(14)), model_dir=URL, max_ep=5)
    shutil.rmtree(machine("first"))
    machine("second")
    checkpoint = stored().checkpoint
    files = stored().files
    traffic["read"].clear()
    resumed = dt.train(hooked(Noisy, stop_at(14)), model_dir=URL, max_ep=5)
    read = {key for key, _ in traffic["read"]}
    optimizers = {name for name, entry in files.items() if "optimizer.pt" in name and entry.parts[0].key in read}
    assert optimizers == {f"checkpoints/{checkpoint}/optimizer.pt"}
    unbroken = dt.train(Noisy, max_ep=5)
    assert_same(resumed, unbroken)
    assert resumed.history == unbroken.history
    torch.testing.assert_close(resumed.best_model.state_dict(), unbroken.best_model.state_dict(), rtol=0, atol=0)


def test_the_store_has_the_kept_checkpoints_and_no_other_object(bucket):
    result = dt.train(Noisy, model_dir=URL, max_ep=9, keep=2)
    assert stored_checkpoints() == [info.name for info in read_tree(result.run_dir).infos]
    objects = {path.removeprefix("/bucket/run/") for path in bucket if OBJECTS in path}
    assert objects == {part.key for part in stored_parts(stored().files)}
    assert len(bucket) == len(objects) + 1
    assert not stored().holder


def test_frozen_weights_are_sent_once_over_two_machines(machine, traffic):
    settings = {"model_dir": URL, "freeze": ["2"], "matmul": "torch", "max_ep": 4}
    dt.train(hooked(Wide, stop_at(6)), **settings)
    machine("second")
    resumed = dt.train(hooked(Wide, stop_at(6)), **settings)
    assert_same(resumed, dt.train(Wide, **settings | {"model_dir": "local"}))
    (frozen,) = (entry for name, entry in stored().files.items() if "/frozen/" in name)
    assert [size for _, size in traffic["written"]].count(frozen.size) == 1


def test_a_stale_copy_gives_way_to_what_another_machine_has_done(machine):
    dt.train(hooked(Noisy, stop_at(4)), model_dir=URL, max_ep=6)
    (run_path(URL) / "note.txt").write_text("never sent")
    machine("second")
    dt.train(hooked(Noisy, by_hand(9, "lr 0.01"), stop_at(20)), model_dir=URL)
    machine("first")
    resumed = dt.train(Noisy, model_dir=URL)
    assert_same(resumed, dt.train(hooked(Noisy, by_hand(9, "lr 0.01")), max_ep=6))
    assert not (resumed.run_dir / "note.txt").exists()


def test_a_run_that_is_deleted_from_the_store_starts_anew():
    dt.train(Noisy, model_dir=URL)
    fsspec.filesystem("memory").rm(URL, recursive=True)
    assert_same(dt.train(Noisy, model_dir=URL, random_seed=1), dt.train(Noisy, random_seed=1))


def test_a_bare_machine_rolls_back_to_a_checkpoint_that_it_has_not_fetched(machine):
    for folder in (URL, "local"):
        machine("first")
        dt.train(hooked(Noisy, by_hand(8, "lr 0.5"), stop_at(15)), model_dir=folder, max_ep=4)
    machine("second")
    results = [dt.train(hooked(Noisy, by_hand(16, "rollback 8")), model_dir=folder) for folder in (URL, "local")]
    assert_same(*results)


def test_a_signals_save_is_sent_before_the_exit():
    with pytest.raises(KeyboardInterrupt):
        dt.train(hooked(Noisy, At(8, lambda _: signal.raise_signal(signal.SIGTERM))), model_dir=URL)
    assert stored().checkpoint == "step-00000008"


def test_a_second_signal_ends_the_wait_for_the_store_and_says_what_it_lacks(link, capsys, monkeypatch):
    def interrupt(trainer):
        link.clear()
        signal.raise_signal(signal.SIGINT)
        monkeypatch.setattr(mirror.Mirror, "_wait_for_round", lambda _: signal.raise_signal(signal.SIGINT))

    with pytest.raises(KeyboardInterrupt):
        dt.train(hooked(Noisy, At(8, interrupt)), model_dir=URL)
    assert stored().checkpoint != "step-00000008"
    assert f"Not all was sent to {URL}. Its latest checkpoint is" in " ".join("".join(capsys.readouterr()).split())


def test_training_goes_on_through_an_outage_which_is_said_and_leaves_no_backlog(link, traffic, capsys, monkeypatch):
    def come_back(trainer):
        statuses.append(status_of(trainer.run_dir)["remote"])
        traffic["written"].clear()
        link.set()

    statuses = []
    monkeypatch.setattr("dtrain.reporting.reporter.STATUS_SECONDS", 0)
    flush = mirror.Mirror.flushing
    trainer = dt.Trainer(hooked(Noisy, At(2, lambda _: link.clear())), model_dir=URL, max_ep=20, keep=1)

    def flush_once_back(self):
        if not statuses:
            come_back(trainer)
        return flush(self)

    monkeypatch.setattr(mirror.Mirror, "flushing", flush_once_back)
    result = trainer.train()
    assert "no route to host" in statuses[0]["error"] and statuses[0]["url"] == URL
    assert statuses[0]["checkpoint"] != stored().checkpoint == "step-00000120"
    assert len(traffic["written"]) < 25  # the 20 checkpoints had 60 files
    assert "".join(capsys.readouterr()).count("keeps trying") == 1
    assert status_of(result.run_dir)["remote"]["checkpoint"] == "step-00000120"


def test_of_several_unsent_checkpoints_the_latest_and_the_best_go_first(link, monkeypatch):
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 0)
    with pytest.raises(dt.Error, match="Cannot reach"):
        dt.train(hooked(Noisy, At(1, lambda _: link.clear())), model_dir=URL, max_ep=8, keep=4)
    link.set()
    tree = read_tree(run_path(URL))
    commits = []
    commit = lease.Lease.commit
    monkeypatch.setattr(
        lease.Lease, "commit", lambda self, **changes: (commit(self, **changes), commits.append(stored_checkpoints()))
    )
    dt.train(Noisy, model_dir=URL)
    assert next(filter(None, commits)) == sorted(reasons_to_keep(tree, keep=1)) != commits[-1]
    assert {tree.latest().name, tree.best().name} <= set(reasons_to_keep(tree, keep=1))
    assert commits[-1] == [info.name for info in tree.infos] and len(tree.infos) > 4


def test_a_run_is_not_finished_while_its_last_checkpoint_is_unsent(link, machine, monkeypatch):
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 0)
    with pytest.raises(dt.Error, match=r"Cannot reach memory://bucket/run.*Start again on this machine"):
        dt.train(hooked(Noisy, At(15, lambda _: link.clear())), model_dir=URL)
    assert status_of(run_path(URL))["state"] == "failed"
    assert stored().checkpoint != "step-00000018"
    link.set()
    fsspec.filesystem("memory").mv(URL, f"{URL}-elsewhere", recursive=True)
    with pytest.raises(dt.ConfigError, match=r"not all sent\. Check that this is the right store"):
        dt.train(Noisy, model_dir=URL)
    fsspec.filesystem("memory").mv(f"{URL}-elsewhere", URL, recursive=True)
    steps = []
    result = dt.train(hooked(Noisy, At(18, steps.append)), model_dir=URL)
    assert (result.state, stored().checkpoint, steps) == ("finished", "step-00000018", [])


def test_forks_and_first_weights_equal_those_from_a_local_run(machine, traffic):
    for folder in (URL, "local"):
        dt.train(Noisy, model_dir=folder, max_ep=4)
    machine("second")
    traffic["read"].clear()
    assert_same(dt.train(Noisy, init_from=URL, max_ep=1), dt.train(Noisy, init_from="local", max_ep=1))
    best = read_tree(Path("local")).best().name
    assert {name for name in names_read(traffic) if not name.endswith((".json", ".ini"))} == {
        f"checkpoints/{best}/model.pt"
    }
    for number, inside in enumerate(("model_latest.pt", f"checkpoints/{best}", f"checkpoints/{best}/model.pt")):
        machine(f"reader{number}")
        assert_same(*(dt.train(Noisy, init_from=f"{run}/{inside}", max_ep=1) for run in (URL, "local")))

    fork = {"fork_at": "15 steps", "lr_initial": 0.01}
    dt.train(hooked(Noisy, stop_at(20)), model_dir=f"{URL}-fork", fork_from=URL, **fork)
    machine("third")
    resumed = dt.train(Noisy, model_dir=f"{URL}-fork", fork_from=URL, **fork)
    assert_same(resumed, dt.train(Noisy, fork_from="local", **fork))
    settings = json.loads((resumed.run_dir / "checkpoints/settings.json").read_text())
    assert settings["fork"]["run"] == settings["values"]["fork_from"] == URL


def test_a_bare_machine_scores_a_run_and_replays_it(machine):
    result = dt.train(hooked(Noisy, by_hand(4, "lr 0.01")), model_dir=URL)
    machine("second")
    assert dt.Trainer(Noisy, model_dir=URL).validate()["loss"] == result.best["loss"]
    assert_same(dt.train(Noisy, replay=URL), result)


def test_files_that_were_copied_to_the_store_as_they_are(machine):
    local = dt.train(hooked(Noisy, stop_at(8)), model_dir="local")
    memory = fsspec.filesystem("memory")
    memory.put("local", URL, recursive=True)
    for seed in (1, 2):  # the second is another file under the same name
        torch.save(dt.train(Noisy, random_seed=seed, max_ep=1).model.state_dict(), "weights.pt")
        memory.put("weights.pt", "bucket/weights.pt")
        assert_same(*(dt.train(Noisy, init_from=f"{at}weights.pt", max_ep=1) for at in ("memory://bucket/", "")))
    assert dt.train(hooked(Noisy, stop_at(10)), model_dir=URL).history[0] == local.history[0]
    machine("second")
    assert_same(dt.train(Noisy, model_dir=URL), dt.train(Noisy))


def test_a_damaged_object_costs_only_its_checkpoint(machine, bucket, capsys):
    dt.train(hooked(Noisy, stop_at(14)), model_dir=URL)
    (part,) = stored().files[f"checkpoints/{stored().checkpoint}/state.pt"].parts
    fsspec.filesystem("memory").pipe(f"{URL}/{part.key}", bytes(part.size))
    machine("second")
    assert_same(dt.train(Noisy, model_dir=URL), dt.train(Noisy))
    assert "Skipping the damaged checkpoint" in "".join(capsys.readouterr())


def test_the_datalinks_token_is_not_stored_and_the_settings_have_the_url(bucket):
    keep_link = At(3, lambda trainer: shutil.copy(trainer.run_dir / "link.json", "link.json"))
    result = dt.train(hooked(Noisy, keep_link), work_dir="memory://bucket/runs")
    files = stored(f"memory://bucket/runs/{result.run_dir.name}").files
    contents = [file.getvalue() for file in bucket.values()]
    contents += [part.content for entry in files.values() for part in entry.parts]
    token = json.loads(Path("link.json").read_text())["token"]
    assert not any(token.encode() in content for content in contents)
    assert "work_dir = memory://bucket/runs" in (result.run_dir / "config.ini").read_text().replace('"', "")


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"model_dir": "nosuch://bucket/run"}, "Cannot open nosuch://bucket/run"),
        ({"fork_from": URL}, f"fork_from = {URL}: that is not a run"),
        ({"init_from": f"{URL}/weights.pt"}, f"init_from = {URL}/weights.pt: .*No such file"),
    ],
)
def test_a_wrong_url_is_named(settings, why):
    with pytest.raises(dt.Error, match=why):
        dt.train(Noisy, **settings)

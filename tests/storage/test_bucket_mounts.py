"""Runs on a file system that cannot rename a folder, as a mounted bucket cannot."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from support.estimators import Noisy
from support.hooks import hooked, stop_at
from support.run_folders import assert_same, checkpoints

import dtrain as dt
from dtrain.storage.checkpoints import CHECKPOINTS, read, read_tree

pytestmark = pytest.mark.quick


@pytest.fixture
def mount(monkeypatch):
    """A list of functions, which are called before each file's move."""
    watchers = []

    def refusing_folders(rename):
        def rename_file(source, target):
            if Path(source).is_dir():
                raise OSError(errno.ENOTSUP, "Operation not supported")
            for watcher in watchers:
                watcher(Path(source), Path(target))
            rename(source, target)

        return rename_file

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refusing_folders(getattr(os, name)))
    return watchers


def test_it_saves_prunes_resumes_and_forks(request):
    settings = {"max_ep": 6, "keep": 2}
    plain = dt.train(Noisy, **settings)
    request.getfixturevalue("mount")
    dt.train(hooked(Noisy, stop_at(18)), model_dir="run", **settings)
    assert_same(dt.train(Noisy, model_dir="run"), plain)
    assert checkpoints("run") == checkpoints(plain)
    assert not list(Path("run").rglob(".draft*"))
    assert_same(dt.train(Noisy, fork_from="run", fork_at="33 steps"), plain)


@pytest.mark.parametrize("direction", ["into its place", "out of it"])
def test_a_kill_halfway_through_a_checkpoints_move_leaves_none_of_it(mount, direction):
    def copy_as_a_kill_leaves_it(source, target):
        folder = (target if direction == "into its place" else source).parent
        is_in_place = folder.parent.name == CHECKPOINTS and folder.name == "step-00000012"
        if is_in_place and len(list(folder.iterdir())) == 2 and not Path("killed").exists():
            shutil.copytree("run/checkpoints", "killed/checkpoints", ignore=shutil.ignore_patterns(".draft-[!m]*"))

    mount.append(copy_as_a_kill_leaves_it)
    unbroken = dt.train(Noisy, model_dir="run", max_ep=5, keep=1, validate_ep=9)
    mount.clear()
    infos = read_tree(Path("killed")).infos
    assert infos and 12 not in [info.step for info in infos]
    assert all(read(Path("killed", CHECKPOINTS, info.name)) for info in infos)
    assert_same(dt.train(Noisy, model_dir="killed"), unbroken)
    assert checkpoints("killed") == [30]

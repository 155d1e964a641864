import os
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from dtrain.remote import lease, manifest, mirror, store


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(mirror, "ROUND_SECONDS", 0.05)
    monkeypatch.setattr(mirror, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(store, "FIRST_PAUSE_SECONDS", 0.002)
    monkeypatch.setattr(lease, "WATCH_SECONDS", 0.01)


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """A function that moves the test to the machine of some name, which has its own cache."""

    def move_to(name):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "machines" / name))
        return Path(os.environ["XDG_CACHE_HOME"])

    move_to("first")
    return move_to


@pytest.fixture(autouse=True)
def bucket():
    """The objects under memory://, by path."""
    yield MemoryFileSystem.store
    MemoryFileSystem.store.clear()
    MemoryFileSystem.pseudo_dirs[:] = [""]


@pytest.fixture
def leases_run_out(monkeypatch):
    monkeypatch.setattr(manifest, "LEASE_SECONDS", 0)


@pytest.fixture
def traffic(monkeypatch):
    """The key and the size of each object that is read or written, apart from the manifests."""
    seen = {"read": [], "written": []}
    read, write = store.Store.read, store.Store.write

    def noting_read(self, key, *bounds):
        content = read(self, key, *bounds)
        if not key.startswith(manifest.MANIFESTS):
            seen["read"].append((key, len(content)))
        return content

    def noting_write(self, key, content):
        write(self, key, content)
        if not key.startswith(manifest.MANIFESTS):
            seen["written"].append((key, len(content)))

    monkeypatch.setattr(store.Store, "read", noting_read)
    monkeypatch.setattr(store.Store, "write", noting_write)
    return seen

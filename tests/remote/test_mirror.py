"""A mirrored folder: the order of its writes, its lease, and files that grow."""

import os
import random
import shutil
import threading
from contextlib import suppress

import pytest
from support.waiting import wait_for

from dtrain.config.paths import run_path
from dtrain.errors import ConfigError, Error
from dtrain.remote import lease, manifest, mirror, uploads
from dtrain.remote.lease import LeaseLost
from dtrain.remote.manifest import MANIFESTS, OBJECTS, read_newest
from dtrain.remote.mirror import Mirror
from dtrain.remote.store import Store, StoreError
from dtrain.remote.working_copy import WorkingCopy

pytestmark = pytest.mark.quick

URL = "memory://bucket/folder"


@pytest.fixture
def writer(machine):
    """Opens the folder for writing, on the machine of some name."""
    opened = []

    def open_on(name):
        machine(name)
        opened.append(Mirror(WorkingCopy(run_path(URL))))
        return opened[-1]

    yield open_on
    for each in opened:
        each._lease.release(tell_store=False)


def version(number):
    return {name: random.Random(f"{name}{number}").randbytes(3000) for name in ("a", f"b{number}")}


def put(opened, files):
    for _, item in list(opened.copy.scan()):
        os.unlink(item)  # noqa: PTH108
    for name, content in files.items():
        (opened.copy.folder / name).write_bytes(content)
        os.utime(opened.copy.folder / name, (0, content[0] + len(content)))


def in_store():
    store = Store(URL)
    return {
        name: b"".join(part.content or store.read(part.key) for part in entry.parts)
        for name, entry in read_newest(store).files.items()
    }


def before_each_request(opened, function):
    """Have a function called before each of a writer's requests, with their number."""
    store = opened.copy.store
    request = store._request
    numbers = iter(range(1000))

    def intercepted(*args, **options):
        function(next(numbers))
        return request(*args, **options)

    store._request = intercepted


def test_at_every_request_the_store_has_one_whole_version(writer):
    opened = writer("first")
    put(opened, version(0))
    opened.flush()
    seen = []
    before_each_request(opened, lambda _: seen.append(in_store()))
    put(opened, version(1))
    opened.flush()
    assert seen[0] == version(0) and seen[-1] == version(1)
    assert all(files in (version(0), version(1)) for files in seen)


@pytest.mark.parametrize("frozen_at", range(11))
def test_a_writer_that_wakes_up_at_any_request_harms_nothing(writer, leases_run_out, monkeypatch, frozen_at):
    monkeypatch.setattr("dtrain.remote.store.PARALLEL_REQUESTS", 1)
    sleeper = writer("first")
    put(sleeper, version(0))
    sleeper.flush()
    frozen = threading.Event()
    woken = threading.Event()

    def freeze(number):
        if number == frozen_at:
            frozen.set()
            woken.wait()

    before_each_request(sleeper, freeze)
    put(sleeper, version(1))
    sleeper.offer(urgent=True)
    wait_for(frozen.is_set)
    successor = writer("second")
    assert {name: (successor.copy.folder / name).read_bytes() for name in in_store()} in (version(0), version(1))
    put(successor, version(0))  # the very files that the sleeper is about to delete
    successor.flush()
    woken.set()
    put(sleeper, version(2))
    with pytest.raises(LeaseLost, match="has taken over"):
        sleeper.flush()
    sleeper.send_rest()
    sleeper.release()
    assert in_store() == version(0)
    successor.release()
    writer("third").flush()
    assert len(Store(URL).names(OBJECTS)) == 2


def test_a_second_writer_is_refused_while_the_first_renews_its_lease(writer, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.02)
    first = writer("first")
    with pytest.raises(ConfigError, match=f"Another process on .* is training in {URL}"):
        writer("second")
    put(first, version(0))
    first.flush()
    first.release()
    assert (writer("second").copy.folder / "a").read_bytes() == version(0)["a"]


def test_after_a_kill_the_same_machine_goes_on_at_once_with_what_it_has_not_sent(writer, monkeypatch):
    monkeypatch.setattr(manifest, "LEASE_SECONDS", 1e6)
    killed = writer("first")
    put(killed, version(0))
    killed.flush()
    (killed.copy.folder / "unsent").write_bytes(b"x")
    killed._lease.release(tell_store=False)
    writer("first").flush()
    assert in_store() == version(0) | {"unsent": b"x"}


def test_an_old_image_of_the_writers_disk_is_not_taken_for_newer(writer, machine):
    opened = writer("first")
    put(opened, version(0))
    opened.flush()
    shutil.copytree(machine("first"), machine("image"))
    for number in (1, 2):
        put(opened, version(number))
        opened.flush()
    opened.release()
    writer("image").flush()
    assert in_store() == version(2)


def test_a_growing_file_is_sent_about_once_and_stays_in_few_parts(writer, traffic, monkeypatch):
    monkeypatch.setattr(uploads, "PART_BYTES", 40_000)
    opened = writer("first")
    rng = random.Random(0)
    content = b""
    for _ in range(200):
        content += (line := rng.randbytes(700))
        with (opened.copy.folder / "journal").open("ab") as file:
            file.write(line)
        opened.flush()
    assert in_store() == {"journal": content}
    assert sum(size for _, size in traffic["written"]) < 4 * len(content)  # whole each time, it would be 100 times
    assert len(Store(URL).names(OBJECTS)) < 12


def test_a_commit_whose_answer_is_lost_is_made_good(writer, monkeypatch):
    opened = writer("first")
    put(opened, version(0))
    opened.flush()
    write = opened.copy.store.write

    def write_and_fail(key, content):
        write(key, content)
        if key.startswith(MANIFESTS):
            raise StoreError("Lost.")

    with monkeypatch.context() as patch, suppress(Error):
        patch.setattr(opened.copy.store, "write", write_and_fail)
        patch.setattr(mirror, "PATIENCE_SECONDS", 0)
        put(opened, version(1))
        opened.flush()
    assert in_store() == version(1)
    put(opened, version(0))
    opened.flush()
    assert in_store() == version(0)


def test_a_deleted_copy_or_folder_ends_the_writer_and_is_not_passed_on(writer, bucket):
    opened = writer("first")
    put(opened, version(0))
    opened.flush()
    shutil.rmtree(opened.copy.folder)
    with pytest.raises(Error, match="has been deleted"):
        opened.flush()
    assert in_store() == version(0)
    opened._lease.release()

    opened = writer("second")
    bucket.clear()
    put(opened, version(1))
    with pytest.raises(LeaseLost):
        opened.flush()
    assert not Store(URL).names(MANIFESTS)


@pytest.mark.parametrize("content", [b"{", b'{"files": {"../outside": {}}}', b'{"files": {"a": {"link": "/etc"}}}'])
def test_a_damaged_manifest_is_refused_and_costs_no_object(writer, content):
    opened = writer("first")
    put(opened, version(0))
    opened.flush()
    opened.release()
    store = Store(URL)
    (name,) = store.names(MANIFESTS)
    store.write(f"{MANIFESTS}/{name}", content)
    with pytest.raises(Error, match="is damaged"):
        writer("second")
    assert len(store.names(OBJECTS)) == 2

import hashlib
import shutil
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from support.digit_images import write_cifar

import dtrain as dt
from dtrain.data import Cifar10
from dtrain.data.sets import cifar

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """The folder that downloads come from."""
    (folder := tmp_path / "mirror").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(cifar, "URL", f"http://127.0.0.1:{server.server_port}/{cifar.ARCHIVE}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def write_archive(folder, without=None):
    written = write_cifar(unpacked := folder / "cifar-10-batches-bin", 4)
    if without:
        (unpacked / without).unlink()
    with tarfile.open(folder / cifar.ARCHIVE, "w:gz") as archive:
        archive.add(unpacked, unpacked.name)
    shutil.rmtree(unpacked)
    return written


def assert_holds(data, images, labels):
    for split, rows in ((data.train, slice(20)), (data.valid, slice(20, 24)), (data.test, slice(20, 24))):
        assert np.array_equal(split.tensors[0], images[rows])
        assert np.array_equal(split.tensors[1], labels[rows])


@pytest.mark.parametrize("place", ["cifar-10-batches-bin", "."])
def test_reads_the_unpacked_files(tmp_path, place):
    written = write_cifar(tmp_path / place, 4)
    with dt.ctx(data_dir=tmp_path):
        data = Cifar10()
    assert_holds(data, *written)
    images, labels = next(iter(data.valid))
    mean, std = (torch.tensor(data.about[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(images, (torch.from_numpy(written[0][20:]) - mean) / std)
    assert labels.dtype == torch.int64
    assert (data.about.kind, data.about.shape, data.classes[3]) == ("image", [3, 32, 32], "cat")


def test_reads_the_archive_and_writes_nothing(tmp_path):
    written = write_archive(folder := tmp_path / "data")
    assert_holds(Cifar10(folder), *written)
    assert [path.name for path in folder.iterdir()] == [cifar.ARCHIVE]


def test_downloads_once(tmp_path, mirror, monkeypatch):
    written = write_archive(mirror)
    monkeypatch.setattr(cifar, "MD5", hashlib.md5((mirror / cifar.ARCHIVE).read_bytes()).hexdigest())
    assert_holds(Cifar10(tmp_path / "new"), *written)
    (mirror / cifar.ARCHIVE).unlink()
    assert_holds(Cifar10(tmp_path / "new"), *written)


def test_a_download_with_the_wrong_checksum_is_not_kept(tmp_path, mirror):
    write_archive(mirror)
    with pytest.raises(dt.ConfigError, match="checksum is wrong"):
        Cifar10(tmp_path / "new")
    assert not list((tmp_path / "new").glob("*.gz"))


def test_a_failed_download_says_where_to_put_the_files(tmp_path):
    with pytest.raises(dt.ConfigError, match=f"Put {cifar.ARCHIVE}.* in {tmp_path}"):
        Cifar10(tmp_path)


@pytest.mark.parametrize("damage", [lambda old: old[:-1], lambda old: b"", lambda old: b"\x0a" + old[1:]])
def test_a_damaged_file_is_named(tmp_path, damage):
    write_cifar(tmp_path, 4)
    path = tmp_path / "data_batch_3.bin"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(dt.ConfigError, match=r"data_batch_3\.bin does not hold"):
        Cifar10(tmp_path)


@pytest.mark.parametrize(
    "damage", [lambda old: old[: len(old) // 2], lambda old: b"<html>", lambda old: old[:-8] + bytes(4) + old[-4:]]
)
def test_a_damaged_archive_is_named(tmp_path, damage):
    write_archive(tmp_path)
    path = tmp_path / cifar.ARCHIVE
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(dt.ConfigError, match=f"{cifar.ARCHIVE} cannot be read"):
        Cifar10(tmp_path)


def test_an_archive_of_something_else_is_refused(tmp_path):
    write_archive(tmp_path, without="test_batch.bin")
    with pytest.raises(dt.ConfigError, match=r"lacks test_batch\.bin"):
        Cifar10(tmp_path)

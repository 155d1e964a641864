import gzip
import hashlib
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dtrain as dt
from dtrain.data.sets import mnist

pytestmark = pytest.mark.quick


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def files():
    with np.load(mnist.SAMPLE_FILE) as sample:
        return {name: idx(sample[name][:50]) for name in mnist.FILES}


@pytest.fixture
def mirror(files, monkeypatch):
    """Serves the files under /good/, other content under /wrong/, and nothing else."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            _, kind, name = self.path.split("/")
            self.send_response(200 if kind in ("good", "wrong") else 404)
            self.end_headers()
            self.wfile.write(gzip.compress(files[name.removesuffix(".gz")] + b"!" * (kind == "wrong")))

        def log_message(self, *args):
            pass

    def use(*kinds):
        monkeypatch.setattr(mnist, "MIRRORS", [f"http://127.0.0.1:{server.server_port}/{kind}/" for kind in kinds])
        return asked

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(mnist, "FILES", {name: hashlib.md5(content).hexdigest() for name, content in files.items()})
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield use
        server.shutdown()


def test_the_sample_is_real_digits_scaled_to_unit_variance():
    data = dt.data.Mnist(batch_size=10_000)
    images, _ = next(iter(data.train))
    assert (data.train.num_total, data.valid.num_total, images.shape[1:]) == (10_000, 2_000, (1, 28, 28))
    assert (images.mean().item(), images.std().item()) == pytest.approx((0, 1), abs=0.02)
    assert next(iter(data.valid))[1][:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]


@pytest.mark.parametrize("place", ["{}", "{}.gz", "MNIST/raw/{}"])
def test_files_are_found_plain_or_gzipped(files, mirror, place):
    asked = mirror("good")
    for name, content in files.items():
        (path := Path("data", place.format(name))).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    assert dt.data.Mnist("mnist", "data").train.num_total == 50
    assert not asked


def test_a_download_is_verified_and_happens_once_for_all_who_share_the_folder(mirror):
    asked = mirror("missing", "wrong", "good")
    with ThreadPoolExecutor(3) as pool:
        totals = list(pool.map(lambda _: dt.data.Mnist("mnist", "data").train.num_total, range(3)))
    assert totals == [50] * 3
    assert len(asked) == len(set(asked)) == 12


def test_without_the_files_the_error_says_which_to_put_where(mirror):
    mirror("missing", "wrong")
    with pytest.raises(dt.ConfigError, match=r"checksum is wrong.*Put train-images-idx3-ubyte, .* in data, or"):
        dt.data.Mnist("mnist", "data")
    assert [path.name for path in Path("data").iterdir() if path.name != ".download.lock"] == []
    with pytest.raises(dt.ConfigError, match="Did you mean mnist-sample"):
        dt.data.Mnist("mnist-smaple", "data")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"<html>not found, sorry", "does not begin"), (idx(np.zeros((2, 3, 3), np.uint8))[:-1], "does not hold"),
     (struct.pack(">4I", 0x803, 2**31, 2**31, 2**31), "limit"), (b"", "cannot be read")],
)  # fmt: skip
def test_a_bad_idx_file_is_named(content, cause):
    Path("images").write_bytes(content)
    with pytest.raises(dt.ConfigError, match=f"images.*{cause}"):
        mnist.read_idx(Path("images"), 3)


@given(st.integers(0, 33), st.binary(max_size=4), st.booleans())
def test_a_mangled_idx_file_is_read_as_it_stands_or_refused(at, patch, packed):
    content = bytearray((gzip.compress if packed else bytes)(idx(np.ones((2, 3, 3), np.uint8))))
    content[at : at + len(patch)] = patch
    (path := Path("images.gz" if packed else "images")).write_bytes(content)
    with suppress(dt.ConfigError):
        read = idx(mnist.read_idx(path, 3))
        assert read == (gzip.decompress(content) if packed else content)

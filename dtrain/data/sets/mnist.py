"""MNIST, by Yann LeCun, Corinna Cortes and Christopher Burges, and other datasets in its IDX format."""

import gzip
import hashlib
import math
import struct
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtrain.config.context import with_ctx
from dtrain.config.paths import local_path
from dtrain.data.data import Data
from dtrain.data.normalize import Normalize
from dtrain.data.sets.download import DOWNLOAD_FOLDER, download
from dtrain.errors import ConfigError, did_you_mean

MIRRORS = ["https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"]
# The MD5 of each file once unpacked.
FILES = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}
SAMPLE_FILE = Path(__file__).with_name("mnist_sample.npz")  # the first 10,000 training and 2,000 test digits
MAX_BYTES = 1 << 32
_IDX_BYTES_MAGIC = 0x800  # an IDX file of bytes begins with this plus its number of dimensions


class Mnist(Data):
    """MNIST's digits, as normalised images of 1 by 28 by 28 with their labels.

    The official test digits serve as both `valid` and `test`. Arguments that are left out come from the settings.

    Args:
        dataset: "mnist-sample" (12,000 bundled digits), "mnist" (all of them), or the name of another set of IDX files
            in `data_dir`. By default it is "mnist" if `data_dir` is given, and the sample if not.
        data_dir: Where the files are, plain or gzipped. "mnist" is downloaded to there, or to ~/.cache/dtrain.
        **options: The arguments of `Data`, such as `augment`.
    """

    @with_ctx
    def __init__(self, dataset: str | None = None, data_dir: Path | str | None = None, **options: Any) -> None:
        default = "mnist" if data_dir else "mnist-sample"
        dataset = (dataset or default).lower()
        if dataset == "mnist-sample":
            with np.load(SAMPLE_FILE) as sample:
                arrays = [sample[name] for name in FILES]
        else:
            paths = _locate_files(dataset, local_path(data_dir or DOWNLOAD_FOLDER / dataset, "data_dir").expanduser())
            arrays = [read_idx(path, dimensions) for path, dimensions in zip(paths, (3, 1, 3, 1), strict=True)]
        train_images, train_labels, test_images, test_labels = arrays
        train = train_images[:, None], train_labels.astype(np.int64)
        test = test_images[:, None], test_labels.astype(np.int64)
        classes = [str(label) for label in range(int(train_labels.max(initial=0)) + 1)]
        about = {"name": dataset, "kind": "image", "shape": list(train[0].shape[1:]), "classes": classes}
        super().__init__(train, test, test, normalize=Normalize([33.32], [78.57]), about=about, **options)


def _locate_files(dataset: str, folder: Path) -> list[Path]:
    """Return the path of each of FILES. Those of "mnist" are downloaded if they are missing."""
    advice = f"Put {', '.join(FILES)} (plain or .gz) in {folder}"
    search_folders = [folder, folder / dataset, folder / "raw"]
    if dataset == "mnist":
        search_folders.append(folder / "MNIST" / "raw")  # where torchvision puts it
    paths = []
    for name, md5 in FILES.items():
        spellings = [name, f"{name}.gz", name.replace("-idx", ".idx")]
        candidates = (parent / spelling for parent in search_folders for spelling in spellings)
        path = next((candidate for candidate in candidates if candidate.is_file()), folder / f"{name}.gz")
        if not path.exists() and dataset != "mnist":
            hint = did_you_mean(dataset, ("mnist", "mnist-sample"))
            raise ConfigError(f"dataset = {dataset}: {name} is missing.{hint} {advice}.")
        if not path.exists():
            alternatives = f"{advice}, or train on the bundled digits with --dataset mnist-sample."
            download(path, [mirror + path.name for mirror in MIRRORS], partial(_has_unpacked_md5, md5), alternatives)
        paths.append(path)
    return paths


def _has_unpacked_md5(md5: str, path: Path) -> bool:
    with gzip.open(path) as file:
        return hashlib.file_digest(file, "md5").hexdigest() == md5


def read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    """Read an IDX file of bytes, plain or gzipped. Raises ConfigError for anything else."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != _IDX_BYTES_MAGIC + dimensions:
                raise ValueError(f"it does not begin as an IDX file of bytes in {dimensions} dimensions does")
            size = math.prod(shape)
            if max(size, math.prod(filter(None, shape))) > MAX_BYTES:
                raise ValueError(f"its header promises more than the limit of {MAX_BYTES:,} bytes")
            array = np.empty(size, np.uint8)
            if file.readinto(array.data) != size or file.read(1):
                raise ValueError(f"it does not hold the {size:,} bytes that its header promises")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise ConfigError(f"{path} cannot be read: {error}. Replace or delete it.") from None
    return array.reshape(shape)

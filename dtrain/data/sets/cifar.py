"""CIFAR-10, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton, in its official binary layout."""

import gzip
import hashlib
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtrain.config.context import with_ctx
from dtrain.config.paths import local_path
from dtrain.data.data import Data
from dtrain.data.normalize import Normalize
from dtrain.data.sets.download import DOWNLOAD_FOLDER, download
from dtrain.errors import ConfigError

ARCHIVE = "cifar-10-binary.tar.gz"
URL = f"https://www.cs.toronto.edu/~kriz/{ARCHIVE}"
MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
FILES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
SHAPE = [3, 32, 32]
RECORD_BYTES = 1 + 3 * 32 * 32  # a label, then the pixels


class Cifar10(Data):
    """CIFAR-10, as normalised images of 3 by 32 by 32 with their labels.

    The official test images serve as both `valid` and `test`. Arguments that are left out come from the settings.

    Args:
        data_dir: Where the binary version is, unpacked or as the archive. If it is missing it is downloaded to there,
            by default under ~/.cache/dtrain.
        **options: The arguments of `Data`, such as `augment`.
    """

    @with_ctx
    def __init__(self, data_dir: Path | str | None = None, **options: Any) -> None:
        *train_records, test_records = _read_files(
            local_path(data_dir or DOWNLOAD_FOLDER / "cifar10", "data_dir").expanduser()
        )
        train = _images_and_labels(train_records)
        test = _images_and_labels([test_records])
        about = {"name": "cifar10", "kind": "image", "shape": SHAPE, "classes": CLASSES}
        normalize = Normalize([125.31, 122.95, 113.87], [62.99, 62.09, 66.70])
        super().__init__(train, test, test, normalize=normalize, about=about, **options)


def _read_files(folder: Path) -> list[NDArray[np.uint8]]:
    """Return the records of each of FILES. The archive is downloaded if they are missing."""
    for parent in (folder / "cifar-10-batches-bin", folder):
        if all((parent / name).is_file() for name in FILES):
            return [_parse_records((parent / name).read_bytes(), parent / name) for name in FILES]
    archive = folder / ARCHIVE
    if not archive.exists():
        download(archive, [URL], _has_official_md5, f"Put {ARCHIVE}, or the six .bin files in it, in {folder}.")
    contents = _unpack(archive)
    return [_parse_records(contents[name], archive / name) for name in FILES]


def _has_official_md5(archive: Path) -> bool:
    with archive.open("rb") as file:
        return hashlib.file_digest(file, "md5").hexdigest() == MD5


def _unpack(archive: Path) -> dict[str, bytes]:
    """Unpack FILES into memory, so that the folder may be read-only and no rank sees a half-written file."""
    contents = {}
    try:
        with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            for member in tar:
                name = PurePosixPath(member.name).name
                if name in FILES and (file := tar.extractfile(member)):
                    contents[name] = file.read()
            stream.read()  # gzip checks its CRC only at the end
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise ConfigError(f"{archive} cannot be read: {error}. Replace or delete it.") from None
    if missing := [name for name in FILES if name not in contents]:
        raise ConfigError(f"{archive} lacks {missing[0]}, so it is not the binary version. Replace or delete it.")
    return contents


def _parse_records(content: bytes, path: Path) -> NDArray[np.uint8]:
    """Return a file's bytes with a row for each record. The `path` is for the error message."""
    array = np.frombuffer(content, np.uint8)
    if not content or len(content) % RECORD_BYTES or array[::RECORD_BYTES].max() >= len(CLASSES):
        raise ConfigError(
            f"{path} does not hold whole records of a label from 0 to 9 and {RECORD_BYTES - 1:,} bytes."
            " Replace or delete it."
        )
    return array.reshape(-1, RECORD_BYTES)


def _images_and_labels(files: list[NDArray[np.uint8]]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    images = np.concatenate([records[:, 1:] for records in files]).reshape(-1, *SHAPE)
    return images, np.concatenate([records[:, 0] for records in files]).astype(np.int64)

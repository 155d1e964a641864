"""Sharded tensors on disk, as folders of torch's distributed checkpoint format. A checkpoint's files refer to them."""

import hashlib
import json
import pickle
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from dtrain.cluster.local import Cluster
from dtrain.errors import WriteError
from dtrain.storage.checkpoints import require_seen
from dtrain.utils import private
from dtrain.utils.files import writing

CHECKSUMS, _METADATA = "checksums.json", ".metadata"
# The format's index is a pickle. It may hold only these and a few private names, so reading it runs no code.
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        "TensorProperties",
    },
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


def write(tensors: Mapping[str, Tensor], folder: Path, cluster: Cluster) -> None:
    """Each rank writes its own rows, and they are on the disk when this returns."""

    def make() -> None:
        with writing(folder.parent):
            folder.mkdir(parents=True)

    def seal() -> None:
        with writing(folder.parent):
            (folder / CHECKSUMS).write_text(json.dumps({name: own for part in sums for name, own in part.items()}))

    cluster.from_chief(make)
    require_seen(folder)
    try:
        dcp.save(dict(tensors), storage_writer=_Writer(folder))
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise WriteError(f"Cannot write to {folder.parent}: {cause}. Any earlier checkpoints are untouched.") from None
    own = [*folder.glob(f"__{cluster.rank}_*"), *[folder / _METADATA] * cluster.is_chief]
    sums = cluster.exchange({path.name: _checksum(path) for path in own})
    cluster.from_chief(seal)


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """It would be the draft's path."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in {*_METADATA_CLASSES.get(module, ()), *private.SHARDED_INDEX_NAMES.get(module, ())}:
            raise pickle.UnpicklingError
        return super().find_class(module, name)


class Folder(dcp.FileSystemReader):
    """Raises ValueError, with the cause, if it is damaged or holds code."""

    def verify(self) -> None:
        path = Path(self.path)
        try:
            for name, checksum in json.loads((path / CHECKSUMS).read_text()).items():
                if _checksum(path / name) != checksum:
                    raise ValueError(f"{path.name}/{name} fails its checksum")
        except OSError as error:
            raise ValueError(f"{path.name}: {error.strerror}") from None

    @cached_property
    def _metadata(self) -> Any:
        try:
            with Path(self.path, _METADATA).open("rb") as file:
                return _Unpickler(file).load()
        except pickle.UnpicklingError:
            raise ValueError(
                f"{Path(self.path).name} holds code or other objects, which dtrain does not load"
            ) from None

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return self._metadata


class StoredTensor:
    """A tensor that has not been read yet."""

    def __init__(self, folder: Folder, key: str) -> None:
        about = folder.read_metadata().state_dict_metadata[key]
        self.folder, self.key, self.shape, self.dtype = folder, key, about.size, about.properties.dtype

    def read(self, into: Tensor | None = None) -> Tensor:
        """Whole, or into a sharded tensor only this rank's rows. No other rank takes part."""
        target = torch.empty(self.shape, dtype=self.dtype) if into is None else into
        with warnings.catch_warnings(action="ignore"):  # torch warns that it is not distributed
            dcp.load({self.key: target.detach()}, storage_reader=self.folder, no_dist=True)
        return target


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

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
from dtrain.storage.checkpoints import require_visible
from dtrain.utils import private
from dtrain.utils.files import explain_write_errors

CHECKSUMS = "checksums.json"
_METADATA = ".metadata"
# The format's index is a pickle. It may hold only these and a few private names, so reading it runs no code.
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
    },
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


def write(tensors: Mapping[str, Tensor], folder: Path, cluster: Cluster) -> None:
    """Write sharded tensors into a new folder. Every rank calls this, and its rows are on the disk on return."""

    def make_folder() -> None:
        with explain_write_errors(folder.parent):
            folder.mkdir(parents=True)

    def write_checksums() -> None:
        merged = {name: checksum for checksums in checksums_by_rank for name, checksum in checksums.items()}
        with explain_write_errors(folder.parent):
            (folder / CHECKSUMS).write_text(json.dumps(merged))

    cluster.from_chief(make_folder)
    require_visible(folder)
    try:
        dcp.save(dict(tensors), storage_writer=_Writer(folder))
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise WriteError(f"Cannot write to {folder.parent}: {cause}. Any earlier checkpoints are untouched.") from None
    written = list(folder.glob(f"__{cluster.rank}_*"))
    if cluster.is_chief:
        written.append(folder / _METADATA)
    checksums_by_rank = cluster.all_gather({path.name: _checksum(path) for path in written})
    cluster.from_chief(write_checksums)


class _Writer(dcp.FileSystemWriter):
    """torch's writer, less the metadata that would record the folder's temporary path."""

    def storage_meta(self) -> None:
        return None


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads only the classes that the format's index is made of."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in {*_METADATA_CLASSES.get(module, ()), *private.SHARDED_INDEX_NAMES.get(module, ())}:
            raise pickle.UnpicklingError
        return super().find_class(module, name)


class ShardFolder(dcp.FileSystemReader):
    """A folder of shards, open for reading. Methods raise ValueError, with the cause, for damage or pickled code."""

    def verify(self) -> None:
        """Compare each file with its checksum."""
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
                return _RestrictedUnpickler(file).load()
        except pickle.UnpicklingError:
            raise ValueError(
                f"{Path(self.path).name} holds code or other objects, which dtrain does not load"
            ) from None

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return self._metadata


class LazyTensor:
    """A sharded tensor on the disk, of which only the shape and dtype have been read."""

    def __init__(self, folder: ShardFolder, key: str) -> None:
        metadata = folder.read_metadata().state_dict_metadata[key]
        self.folder = folder
        self.key = key
        self.shape = metadata.size
        self.dtype = metadata.properties.dtype

    def read(self, into: Tensor | None = None) -> Tensor:
        """Read the full tensor, or only this rank's rows `into` a sharded one. No other rank takes part."""
        target = torch.empty(self.shape, dtype=self.dtype) if into is None else into
        with warnings.catch_warnings(action="ignore"):  # torch warns that it is not distributed
            dcp.load({self.key: target.detach()}, storage_reader=self.folder, no_dist=True)
        return target


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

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

from dtrain.cluster.keepalive import on_each
from dtrain.cluster.local import Cluster
from dtrain.config.paths import url_of
from dtrain.errors import WriteError
from dtrain.remote.working_copy import fetch, stored_files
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


def write(tensors: Mapping[str, Tensor], folder: Path, cluster: Cluster) -> list[Path]:
    """Write sharded tensors into a new folder. Every rank calls this, and gets its files once they are on the disk."""

    def make_folder() -> None:
        with explain_write_errors(folder.parent):
            folder.mkdir(parents=True)

    def write_checksums() -> None:
        merged = {name: checksum for checksums in checksums_by_rank for name, checksum in checksums.items()}
        with explain_write_errors(folder.parent):
            (folder / CHECKSUMS).write_text(json.dumps(merged))

    cluster.from_chief(make_folder)
    if url_of(folder):  # each host has a working copy of its own
        folder.mkdir(parents=True, exist_ok=True)
    require_visible(folder)
    try:
        dcp.save(dict(tensors), storage_writer=_Writer(folder, cluster))
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise WriteError(f"Cannot write to {folder.parent}: {cause}. Any earlier checkpoints are untouched.") from None
    written = list(folder.glob(f"__{cluster.rank}_*"))
    if cluster.is_chief:
        written.append(folder / _METADATA)
    checksums_by_rank = cluster.all_gather(on_each(cluster, lambda: {path.name: _checksum(path) for path in written}))
    cluster.from_chief(write_checksums)
    return written


class _Writer(dcp.FileSystemWriter):
    """torch's writer, less the metadata that would record the folder's temporary path. It waits for a slow disk."""

    def __init__(self, folder: Path, cluster: Cluster) -> None:
        super().__init__(folder)
        self._cluster = cluster

    def storage_meta(self) -> None:
        return None

    def write_data(self, plan: Any, planner: Any) -> Any:
        write_data = super().write_data

        def write_rows() -> Any:
            try:
                return write_data(plan, planner)
            except Exception as error:  # so that every rank learns of it, and goes on to torch's next collective
                raise WriteError(str(error)) from None

        return on_each(self._cluster, write_rows)


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads only the classes that the format's index is made of."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in {*_METADATA_CLASSES.get(module, ()), *private.SHARDED_INDEX_NAMES.get(module, ())}:
            raise pickle.UnpicklingError
        return super().find_class(module, name)


class ShardFolder(dcp.FileSystemReader):
    """A folder of shards, open for reading. Methods raise ValueError, with the cause, for damage or pickled code."""

    def verify(self) -> None:
        """Compare each file with its checksum. One that is still in object storage is checked when it is fetched."""
        path = Path(self.path).resolve()
        unfetched = {file.name for file in stored_files(path) if not file.exists()}
        try:
            for name, checksum in json.loads((path / CHECKSUMS).read_text()).items():
                if name not in unfetched and _checksum(path / name) != checksum:
                    raise ValueError(f"{path.name}/{name} fails its checksum")
        except OSError as error:
            raise ValueError(f"{path.name}: {error.strerror}") from None

    @cached_property
    def _metadata(self) -> Any:
        fetch(Path(self.path, _METADATA))
        try:
            with Path(self.path, _METADATA).open("rb") as file:
                return _RestrictedUnpickler(file).load()
        except pickle.UnpicklingError:
            raise ValueError(
                f"{Path(self.path).name} holds code or other objects, which dtrain does not load"
            ) from None

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return self._metadata

    def read_data(self, plan: Any, planner: Any) -> Any:
        """Read what a plan asks for, after fetching just the files that hold it."""
        names = {self._metadata.storage_data[item.storage_index].relative_path for item in plan.items}
        fetch(*(Path(self.path, name) for name in names))
        return super().read_data(plan, planner)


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

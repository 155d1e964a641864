"""The manifest: all of a remote folder's files at one moment, and who writes it. The newest one counts."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Annotated, Any

import xxhash
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from dtrain.errors import Error
from dtrain.remote.store import Store

MANIFESTS = "dtrain-manifests"
OBJECTS = "dtrain-objects"
PART_BYTES = 32 << 20  # the most that one object holds
INLINE_BYTES = 1024  # a part up to this size stands in the manifest itself
LEASE_SECONDS = 30.0  # without a new manifest, after which its writer counts as gone
LAYOUT = 1  # the version of what this package stores


def stays_inside(name: str) -> bool:
    """Whether a relative path cannot lead out of its folder."""
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def _require_inside(name: str) -> str:
    if not stays_inside(name):
        raise ValueError("it leads out of the folder")
    return name


Name = Annotated[str, AfterValidator(_require_inside)]


class Part(BaseModel):
    """A stretch of a file: the object `key` from `start` on, or else `content`."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    size: int
    digest: str = ""  # which a plain file lacks
    key: Name = ""
    start: int = 0
    content: bytes = b""


class Entry(BaseModel):
    """A file, or a symbolic link."""

    parts: list[Part] = []
    link: Name = ""
    mtime_ns: int = 0

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def placed_parts(self) -> Iterator[tuple[int, Part]]:
        """Each part, after its offset in the file."""
        offset = 0
        for part in self.parts:
            yield offset, part
            offset += part.size


class Manifest(BaseModel):
    """A remote folder's files, by their path in it."""

    layout: int = LAYOUT
    files: dict[Name, Entry] = {}
    checkpoint: str = ""  # the name of the latest one among the files
    source: str = ""  # the id of the working copy that the files were sent from
    revision: int = 0  # how often that has sent them
    holder: str = ""  # the host that holds the lease, if one does
    written_at: float = 0.0

    @property
    def lease_left(self) -> float:
        """The seconds for which the holder still counts as alive."""
        left = self.written_at + LEASE_SECONDS - time.time()
        return min(max(left, 0), LEASE_SECONDS) if self.holder else 0


def digest_of(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def stored_parts(files: Mapping[str, Entry]) -> list[Part]:
    """The parts that are objects of dtrain's own."""
    return [part for entry in files.values() for part in entry.parts if part.key.startswith(f"{OBJECTS}/")]


def read_newest(store: Store) -> Manifest | None:
    """Read a folder's newest manifest, if it has any. One that is empty or cut short is passed over."""
    while True:
        with suppress(FileNotFoundError):  # a newer one has replaced it since the listing
            return _first_whole(store, store.names(MANIFESTS)[::-1])


def _first_whole(store: Store, names: list[str]) -> Manifest | None:
    for name in names:
        with suppress(ValidationError):
            manifest = Manifest.model_validate_json(store.read(f"{MANIFESTS}/{name}"))
            if manifest.layout > LAYOUT:
                raise Error(f"{store.url} was written by a later dtrain. Upgrade dtrain.")
            return manifest
    if names and store.names(OBJECTS):
        raise Error(f"{store.url}/{MANIFESTS} is damaged. Restore it from a copy, or delete all of {store.url}.")
    return None


def list_plain_files(store: Store, folder: str = "") -> dict[str, Entry]:
    """Entries for the files that another program has put in the store under their own names."""
    files = {}
    for name, info in store.listing(folder).items():
        key = f"{folder}/{name}".lstrip("/")
        if info["type"] != "directory":
            files[key] = plain_entry(key, info)
        elif key not in (MANIFESTS, OBJECTS):
            files |= list_plain_files(store, key)
    return files


def plain_entry(key: str, info: Mapping[str, Any]) -> Entry:
    """The entry for a plain file that fsspec describes by `info`.

    File systems differ in how they tell a file's version. So its time is made up from all that is told of it.
    """
    version = xxhash.xxh32_intdigest(repr(sorted(info.items())).encode())
    size = info["size"]
    parts = [Part(size=min(PART_BYTES, size - start), key=key, start=start) for start in range(0, size, PART_BYTES)]
    return Entry(parts=parts, mtime_ns=version % 10**9 * 10**9)

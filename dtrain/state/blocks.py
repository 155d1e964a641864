"""Copies of bytes, each kept once by its digest, for as long as something refers to it."""

import os
from tempfile import TemporaryFile
from typing import IO, Any
from weakref import WeakValueDictionary, finalize

from dtrain.state import arrays, digest

IN_MEMORY = 1 << 25  # bytes of what objects hold at first
ON_DISK = 1 << 31  # and so many more go to a temporary file


class Block:
    """Some bytes, in memory or in a file. One that is in neither has only its digest."""

    __slots__ = "__weakref__", "_content", "_file", "_offset", "digest", "size"

    def __init__(self, name: str, size: int, content: Any = None, file: int = -1, offset: int = 0) -> None:
        self.digest, self.size = name, size
        self._content, self._file, self._offset = content, file, offset

    @property
    def is_kept(self) -> bool:
        return self._content is not None or self._file >= 0

    def read(self) -> bytes:
        return os.pread(self._file, self.size, self._offset) if self._content is None else self._content


class BlockStore:
    """Owns the blocks of one process's snapshots.

    What objects hold at first is mostly data that will never change. So only a little of it stays in memory.
    """

    def __init__(self, on_disk: int | None = None) -> None:
        self._room = ON_DISK if on_disk is None else on_disk
        self._blocks: WeakValueDictionary[str, Block] = WeakValueDictionary()
        self._first_in_memory = self._first_on_disk = 0
        self._file: IO[bytes] | None = None

    def keep(self, content: bytes, first: bool = False) -> Block:
        return self._kept(digest.of_bytes(content), content, first)

    def keep_in_blocks(self, content: arrays.Bytes, first: bool = False) -> list[Block]:
        """Only the blocks that are new are copied."""
        names, size = digest.of_blocks(content), digest.BLOCK
        return [self._kept(name, content[i * size : (i + 1) * size], first) for i, name in enumerate(names)]

    def _kept(self, name: str, part: arrays.Bytes, first: bool) -> Block:
        if (block := self._blocks.get(name)) is None:
            if first and self._first_in_memory + len(part) > IN_MEMORY:
                block = self._spooled(name, part)
            else:
                block = Block(name, len(part), bytes(arrays.on_host(part)))
                self._first_in_memory += len(part) if first else 0
            self._blocks[name] = block
        return block

    def _spooled(self, name: str, part: arrays.Bytes) -> Block:
        offset, size = self._first_on_disk, len(part)
        if offset + size > self._room:
            return Block(name, size)
        try:
            if self._file is None:
                self._file = TemporaryFile()  # noqa: SIM115
                finalize(self, self._file.close)
            whole = os.pwrite(self._file.fileno(), memoryview(arrays.on_host(part)), offset) == size
        except OSError:
            whole = False
        self._first_on_disk = offset + size if whole else self._room  # a disk that is full takes no more
        return Block(name, size, None, self._file.fileno(), offset) if whole and self._file else Block(name, size)

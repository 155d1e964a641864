"""A content-addressed store: each block of bytes is stored once, for as long as something refers to it."""

import os
from tempfile import TemporaryFile
from typing import IO, Any
from weakref import WeakValueDictionary, finalize

from dtrain.state import arrays, digest

MEMORY_LIMIT = 1 << 25  # bytes of the objects' initial contents that stay in memory
DISK_LIMIT = 1 << 31  # further bytes of them that go to a temporary file


class Block:
    """Bytes with their digest. They are in memory or in a file, unless they were too large to store."""

    __slots__ = "__weakref__", "_content", "_file", "_offset", "digest", "size"

    def __init__(self, name: str, size: int, content: Any = None, file: int = -1, offset: int = 0) -> None:
        self.digest = name
        self.size = size
        self._content = content
        self._file = file  # a file descriptor, or -1
        self._offset = offset

    @property
    def is_stored(self) -> bool:
        return self._content is not None or self._file >= 0

    def read(self) -> bytes:
        return os.pread(self._file, self.size, self._offset) if self._content is None else self._content


class BlockStore:
    """Stores the blocks of one process's snapshots.

    The `initial` contents of objects are mostly data that will never change, so only a little of them stays in memory.
    """

    def __init__(self, disk_limit: int | None = None) -> None:
        self._disk_limit = DISK_LIMIT if disk_limit is None else disk_limit
        self._blocks: WeakValueDictionary[str, Block] = WeakValueDictionary()
        self._initial_in_memory = 0
        self._initial_on_disk = 0
        self._file: IO[bytes] | None = None

    def add(self, content: bytes, initial: bool = False) -> Block:
        """Store the bytes as one block, or return the equal block that is already stored."""
        return self._add(digest.of_bytes(content), content, initial)

    def add_in_blocks(self, content: arrays.Bytes, initial: bool = False) -> list[Block]:
        """Store the bytes as blocks of a fixed size. Only the blocks that are new are copied."""
        names = digest.of_blocks(content)
        size = digest.BLOCK_BYTES
        return [self._add(name, content[i * size : (i + 1) * size], initial) for i, name in enumerate(names)]

    def _add(self, name: str, content: arrays.Bytes, initial: bool) -> Block:
        if (block := self._blocks.get(name)) is None:
            if initial and self._initial_in_memory + len(content) > MEMORY_LIMIT:
                block = self._spill_to_disk(name, content)
            else:
                block = Block(name, len(content), bytes(arrays.to_host(content)))
                if initial:
                    self._initial_in_memory += len(content)
            self._blocks[name] = block
        return block

    def _spill_to_disk(self, name: str, content: arrays.Bytes) -> Block:
        """Append the bytes to the temporary file. If they do not fit, the block has only their digest."""
        offset = self._initial_on_disk
        size = len(content)
        if offset + size > self._disk_limit:
            return Block(name, size)
        try:
            if self._file is None:
                self._file = TemporaryFile()  # noqa: SIM115
                finalize(self, self._file.close)
            is_written = os.pwrite(self._file.fileno(), memoryview(arrays.to_host(content)), offset) == size
        except OSError:
            is_written = False
        if not is_written or self._file is None:
            self._initial_on_disk = self._disk_limit  # the disk is full, so nothing more is tried
            return Block(name, size)
        self._initial_on_disk = offset + size
        return Block(name, size, None, self._file.fileno(), offset)

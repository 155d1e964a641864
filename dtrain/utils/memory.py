"""Recognising that memory has run out, and getting back what the failed code held."""

import gc
import traceback

import torch

from dtrain.errors import ConfigError

# Apple's GPUs, the CPU's allocator, cuDNN and cuBLAS raise a plain RuntimeError.
_PHRASES = ("out of memory", "can't allocate memory", "STATUS_ALLOC_FAILED")


class OutOfMemory(ConfigError, torch.OutOfMemoryError):
    """A pass does not fit, and dtrain cannot divide it. The message says why, and what to set."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation has failed. An error that dtrain has explained already does not count."""
    if isinstance(error, OutOfMemory):
        return False
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _PHRASES)


def release_frames(error: BaseException) -> None:
    """Free the tensors that an exception holds through the variables of its traceback. It can still be printed."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    gc.collect()

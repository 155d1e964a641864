"""Training with the weights divided among the ranks."""

from dtrain.sharding.fsdp import MMAP_THRESHOLD_IN_BUILD, Sharding, is_enabled

__all__ = ["MMAP_THRESHOLD_IN_BUILD", "Sharding", "is_enabled"]

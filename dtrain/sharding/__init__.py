"""Training with the weights divided among the ranks."""

from dtrain.sharding.fsdp import KEPT_IN_BUILDING, Sharding, applies

__all__ = ["KEPT_IN_BUILDING", "Sharding", "applies"]

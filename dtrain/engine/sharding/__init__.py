"""Training with the weights divided among the ranks."""

from dtrain.engine.sharding.division import Sharding, applies

__all__ = ["Sharding", "applies"]

"""Training a LightningModule as it is. Lightning itself is imported only by way of the module's own classes."""

from dtrain.integrations.lightning.adapting import estimator_for_fit, from_lightning
from dtrain.integrations.lightning.checkpoint import to_lightning

__all__ = ["estimator_for_fit", "from_lightning", "to_lightning"]

"""Hugging Face's models, trained as they are: dict batches go to the model, which computes its own loss.

estimator.py has the step, `predict` and `export`. head.py says what a model's loss is a mean over, batches.py makes its
batches, and generation.py its text.
"""

from dtrain.integrations.transformers.estimator import estimator_for_fit, from_transformers

__all__ = ["estimator_for_fit", "from_transformers"]

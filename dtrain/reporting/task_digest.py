"""A digest of what a run's score is measured on. Runs are ranked together only if they have the same."""

from dtrain.config.spec import StoredSettings
from dtrain.data.fingerprint.fingerprints import Fingerprint
from dtrain.estimator import Estimator
from dtrain.state import digest

DIGEST_LENGTH = 16


def task_digest(stored: StoredSettings, estimator: Estimator, metric: str) -> str:
    """Digest the first validation set, or else the training set. If the score is the loss, how that is computed too."""
    fingerprints = stored.fingerprints
    validated = next((name for name in fingerprints if name.startswith("valid")), None)
    parts = Fingerprint.from_text(fingerprints[validated or "train"]).parts.values()
    # Of floats only the rounded norm counts, since another processor may compute other last bits.
    task: list[object] = [(part.discrete, [f"{norm:.3g}" for norm in part.sketch[:1]]) for part in parts]
    if metric.rpartition("/")[2] == "loss" or not validated:
        criterion = [code for name, code in sorted(stored.code.items()) if name.startswith("loss")]
        steps = [getattr(step, "__qualname__", "") for step in (estimator.step, estimator.valid_step)]
        task += [criterion, steps]
    return digest.of_bytes(repr(task).encode())[:DIGEST_LENGTH]

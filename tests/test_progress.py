"""How far a run has come."""

import pytest

from dtrain.progress import Progress

pytestmark = pytest.mark.quick


def test_epochs_have_a_fraction_only_if_their_length_is_known():
    progress = Progress(epoch=2, position=10)
    assert (progress.epochs(40), progress.epochs(None)) == (2.25, 2)


def test_progress_is_restored_from_its_state():
    saved, restored = Progress(step=7, epoch=1, position=10, settled=True, train={"loss": 0.5}), Progress()
    restored.load_state_dict(saved.state_dict())
    assert restored == saved

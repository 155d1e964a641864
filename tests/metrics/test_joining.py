"""The outputs of several batches are joined in the form that they have."""

import numpy as np
import pytest
import torch
from support.three_splits import TEST, predicted


@pytest.mark.parametrize("size", [2, 3, 11, 64])
def test_outputs_are_joined_in_the_form_that_they_have(size):
    def forward(x):
        found = [{"boxes": row[row > 0]} for row in x]
        return {"pair": (x, -x), "names": [f"{row[0]:.2f}" for row in x], "found": found, "flat": x[x > 0], "no": None}

    own, whole = predicted(forward, size).predict("test"), forward(TEST[0])
    assert own.pop("names") == whole.pop("names")
    torch.testing.assert_close(own, whole)


@pytest.mark.parametrize("size", [1, 2, 4, 5, 12])
def test_no_size_of_batch_is_mistaken_for_a_dimension_of_the_output(size):
    def forward(x):
        states = x[:, :2].T[..., None], x[:, :4].T
        return {"states": states, "with aux": (x, x.new_ones(())), "nodes": x.repeat(1, 2).view(-1, 4)}

    own, whole = predicted(forward, size).predict(TEST[0][:12]), forward(TEST[0][:12])
    whole["with aux"] = TEST[0][:12], torch.ones(-(-12 // size))
    torch.testing.assert_close(own, whole)


def test_nothing_that_cannot_be_joined_is_dropped():
    def forward(x):
        return torch.distributions.Normal(x, 1), [max(0, v) for v in x[:, 0].tolist()], x.T[: len(x) + 1], np.array(1.0)

    normals, mixed, padded, ones = predicted(forward, 5).predict(x := TEST[0][:7])
    torch.testing.assert_close(torch.cat([normal.mean for normal in normals]), x)
    torch.testing.assert_close(padded, [*x[:5], *x[5:, :3]])
    assert (mixed, ones.tolist()) == (pytest.approx(x[:, 0].relu().tolist(), abs=1e-6), [1, 1])

"""The digest sees every change, and nothing but the content."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from dtrain.state import digest

pytestmark = pytest.mark.quick

LAYOUTS = {
    "C": lambda a: a,
    "transposed": lambda a: a.T,
    "with gaps": lambda a: a[::2, 1::3],
    "a tensor": torch.from_numpy,
    "a transposed tensor": lambda a: torch.from_numpy(a).T,
    "bfloat16": lambda a: torch.from_numpy(a).bfloat16(),
}


@given(st.sampled_from(list(LAYOUTS)), st.sampled_from([4, 30, 900]), st.randoms())
def test_one_number_anywhere_changes_it_and_the_layout_does_not(layout, size, rng):
    array = LAYOUTS[layout](np.zeros((size, size + 1), np.float32))
    before = digest.of_object(array)
    assert digest.of_object(array.copy() if isinstance(array, np.ndarray) else array.contiguous()) == before
    array[rng.randrange(array.shape[0]), rng.randrange(array.shape[1])] = -0.0
    assert digest.of_object(array) != before


def test_values_that_look_alike_differ():
    values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, [[1]], [1, []], [[], 1], np.int8(1), np.ones(1), np.ones((1, 1))]
    values += [
        torch.ones(1),
        torch.ones(1).int(),
        torch.ones(1).to_sparse(),
        nn.HuberLoss(delta=1),
        nn.HuberLoss(delta=2),
    ]
    values += [
        torch.relu,
        torch.tanh,
        pd.Series([1]),
        pd.Series([2]),
        Image.new("L", (1, 1)),
        Image.new("L", (1, 1), 9),
    ]
    assert len(set(map(digest.of_object, values))) == len(values)


@pytest.mark.medium
def test_it_is_the_same_in_another_process():
    code = (
        "from dtrain.state import digest; print(digest.of_object({'a': {'x', 'y', 'z', ('p', 'q')}, 'b': [len, 0.5]}))"
    )
    other = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert other.strip() == digest.of_object({"a": {"z", ("p", "q"), "y", "x"}, "b": [len, 0.5]})


def test_it_says_what_it_cannot_tell():
    with pytest.raises(digest.DigestError, match=r"loss\[1\] is an iterator"):
        digest.of_object([0, (n for n in range(3))], name="loss")


def test_the_devices_hash_sees_signs_swaps_and_lengths():
    def blocks(numbers):
        return digest.on_device(numbers.view(torch.uint8))

    numbers = torch.arange(digest.BLOCK_BYTES // 4 + 10.0)
    flipped, swapped = numbers.clone(), numbers.clone()
    flipped[[1, 3]] *= -1
    swapped[[-1, -2]] = swapped[[-2, -1]]
    first, last = blocks(numbers)
    assert blocks(flipped)[0] != first and blocks(flipped)[1] == last
    assert blocks(swapped)[0] == first and blocks(swapped)[1] != last
    assert blocks(torch.zeros(3)) != blocks(torch.zeros(4))


def test_a_tensor_can_still_be_resized_afterwards():
    digest.of_object(large := torch.zeros(digest.SMALL_ARRAY_BYTES))
    assert len(large.resize_(2 * digest.SMALL_ARRAY_BYTES)) == 2 * digest.SMALL_ARRAY_BYTES

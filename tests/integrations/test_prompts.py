"""The parts of the transformers integration that need no model."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import dtrain as dt
from dtrain.integrations.transformers import generation

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("tokens", "mask"),
    [([[5, 6, 9], [7, 8, 4]], [[1, 1, 0], [1, 1, 1]]), ([[9, 5, 6], [7, 8, 4]], [[0, 1, 1], [1, 1, 1]])],
    ids=["right", "left"],
)
def test_a_decoders_prompts_are_padded_on_the_left_whichever_side_the_collator_took(tokens, mask):
    batch = {"input_ids": torch.tensor(tokens), "attention_mask": torch.tensor(mask)}
    prompts = generation.prompts(SimpleNamespace(is_encoder_decoder=False), batch)
    assert prompts["input_ids"].tolist() == [[0, 5, 6], [7, 8, 4]]
    assert prompts["attention_mask"].tolist() == [[0, 1, 1], [1, 1, 1]]


@pytest.mark.parametrize("model", ["distilgpt2", nn.Linear(1, 1)], ids=["name", "module"])
def test_what_is_no_transformers_model_is_refused(model):
    with pytest.raises(dt.ConfigError, match="as from_pretrained returns it"):
        dt.from_transformers(model)

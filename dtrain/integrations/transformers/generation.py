"""Generating text for a batch that was collated as for training."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import dtrain as dt
from dtrain.integrations.transformers.head import IGNORED, Head

DEFAULT_NEW_TOKENS = 128


def prompts(head: Head, batch: Mapping[str, Any]) -> dict[str, Any]:
    """What `generate` is given of a batch. A decoder's prompts are padded on the left, so that it goes on from them."""
    if head.is_encoder_decoder or "input_ids" not in batch:
        return {name: value for name, value in batch.items() if "label" not in name and "decoder_" not in name}
    tokens = batch["input_ids"]
    kept = batch["attention_mask"].bool() if "attention_mask" in batch else torch.ones_like(tokens, dtype=torch.bool)
    if "labels" in batch:
        before_answer = kept & ((batch["labels"] != IGNORED).cumsum(1) == 0)
        has_prompt = before_answer.sum(1, keepdim=True) > 1  # one token is only the mark of the text's beginning
        kept = torch.where(has_prompt, before_answer, kept)

    def padded_left(values: Tensor) -> Tensor:
        rows = [row[mask] for row, mask in zip(values, kept, strict=True)]
        return pad_sequence(rows, batch_first=True, padding_side="left")

    others = {name: value for name, value in batch.items() if "label" not in name and name != "position_ids"}
    per_token = {name: padded_left(batch[name]) for name in ("input_ids", "token_type_ids") if name in batch}
    return others | per_token | {"attention_mask": padded_left(kept.long())}


def generate(model: Any, head: Head, tokenizer: Any, inputs: Mapping[str, Any], new_tokens: int | None) -> list[str]:
    """The text that the model generates for each sample, by its `generation_config`, without the prompt."""
    if tokenizer is None:
        raise dt.ConfigError(f"{head.name} predicts text, which needs a tokenizer. Give dt.from_transformers one.")
    config = model.generation_config
    new_tokens = new_tokens or config.max_new_tokens or DEFAULT_NEW_TOKENS
    prompt_length = 0 if head.is_encoder_decoder or "input_ids" not in inputs else inputs["input_ids"].shape[1]
    positions = getattr(head.config, "max_position_embeddings", None)
    if prompt_length and positions and prompt_length + new_tokens > positions:
        raise dt.ConfigError(
            f"A prompt of {prompt_length:,} tokens and max_new_tokens = {new_tokens} are over {head.name}'s limit of"
            f" {positions:,}. Shorten the prompt, or lower max_new_tokens."
        )
    padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    tokens = model.generate(
        **inputs,
        max_new_tokens=new_tokens,
        pad_token_id=padding,
        num_return_sequences=1,
        return_dict_in_generate=False,
    )
    return tokenizer.batch_decode(tokens[:, prompt_length:], skip_special_tokens=True)

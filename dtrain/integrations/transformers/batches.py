"""From a data set to the dicts that a transformers model takes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, Subset, default_collate

import dtrain as dt
from dtrain.integrations.transformers.head import IGNORED, Head

Collate = Callable[[list[Any]], Any]
_LABEL_COLUMNS = ("label", "label_ids")  # which collators rename to "labels"
_PADDING_COLLATORS = ("WithPadding", "ForSeq2Seq", "ForTokenClassification", "ForLanguageModeling")
_TRIED_SAMPLES = 16


def make_data(
    head: Head, train: Any, valid: Any, collate: Collate | None, tokenizer: Any, by_length: bool
) -> dt.data.Data:
    """The Data for these sets. With `by_length`, each step is cut into passes of like length where it can be."""
    train, valid = (_as_samples(source, head) for source in (train, valid))
    about = {"kind": "text" if head.main_input == "input_ids" else None, "classes": head.classes}
    sources = [source for source in (train, valid) if source is not None]
    loaders: list[Any] = [source for source in sources if isinstance(source, DataLoader | dt.data.Batches)]
    if collate is None and loaders:
        if not all(_is_plain(loader) and loader.collate_fn is loaders[0].collate_fn for loader in loaders):
            return dt.data.Data(train, valid, about=about)
        collate = None if loaders[0].collate_fn is default_collate else loaders[0].collate_fn

    collator = Collator(head, collate, tokenizer)
    mask = None
    if _is_from_transformers(collate) and getattr(collate, "mlm", False):
        mask = partial(_collate_alone, collator)
        collator = Collator(head, None, tokenizer)
    length = None
    can_divide = by_length and head.ignores_padding and all(map(_is_plain, loaders))
    if can_divide and (mask or collate is None or _only_pads(collator, train)):
        length = partial(sample_length, counts_labels=head.is_encoder_decoder and head.generates)
    return dt.data.Data(
        train, valid, transform=mask, valid_transform=mask, collate=collator, length=length, about=about
    )


def _collate_alone(collate: Collate, sample: Any) -> dict[str, Any]:
    """One sample as a masking collator leaves it. As a transform, its draws do not depend on the batch."""
    return {name: rows[0] for name, rows in collate([sample]).items()}


def _as_samples(source: Any, head: Head) -> Any:
    """A Dataset of dicts in place of a DataFrame, a list of dicts, or columns such as a tokenizer returns."""
    if type(source).__name__ == "DataFrame":
        source = source.to_dict("records")
    elif isinstance(source, Mapping) and head.main_input in source:
        if len({len(column) for column in source.values()}) > 1:
            sizes = {name: len(column) for name, column in source.items()}
            raise dt.ConfigError(f"The columns of a data set differ in length: {sizes}.")
        source = [dict(zip(source, row, strict=True)) for row in zip(*source.values(), strict=True)]
    if isinstance(source, list) and source and isinstance(source[0], Mapping):
        return Subset(source, range(len(source)))  # type: ignore[arg-type]  # Data takes a list of two for columns
    return source


def _is_plain(loader: Any) -> bool:
    """Whether it is a DataLoader with nothing of its own but a collate function."""
    is_usual = type(loader) is DataLoader and type(loader.sampler) in (RandomSampler, SequentialSampler)
    return is_usual and loader.batch_size is not None


def _only_pads(collator: "Collator", source: Any) -> bool:
    """Whether the first samples are in a batch what each is alone, but for masked padding on the right.

    Padding on the left moves the positions, and gives the first token a loss. A stream is not read for this, so there
    only transformers' padding collators are trusted.
    """
    dataset = source.dataset if isinstance(source, DataLoader) else source
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        return collator.is_known_to_pad
    samples = [dataset[index] for index in range(min(len(dataset), _TRIED_SAMPLES))]
    alone = [row for sample in samples for row in _unpadded_rows(collator([sample]))]
    if samples and not collator.pads_left and alone == _unpadded_rows(collator(samples)):
        return True
    dt.log.data.info("collate does more than pad on the right and mask, so steps are not cut into passes by length.")
    return False


def _unpadded_rows(batch: Any) -> list[Any]:
    """Each row's tokens and labels, less the padding on the right that the model is told of."""
    if not (isinstance(batch, Mapping) and isinstance(batch.get("input_ids"), torch.Tensor)):
        return []
    tokens = batch["input_ids"]
    labels = batch.get("labels")
    masks = batch.get("attention_mask", tokens >= 0)
    rows = [row[: int(mask.sum())].tolist() for row, mask in zip(tokens, masks, strict=True)]
    if not isinstance(labels, torch.Tensor):
        return rows
    return [(row, own[own != IGNORED].tolist()) for row, own in zip(rows, labels, strict=False)]


def sample_length(sample: Any, counts_labels: bool) -> int:
    """A sample's tokens, or its characters if it has yet to be tokenized."""
    if isinstance(sample, Mapping) and "input_ids" in sample:
        return len(sample["input_ids"]) + (len(sample.get("labels", ())) if counts_labels else 0)
    parts = sample.values() if isinstance(sample, Mapping) else sample if isinstance(sample, tuple) else [sample]
    return sum(len(part) for part in parts if isinstance(part, str | list))


class Collator:
    """Collates with the user's function, with one of transformers' collators, or else by padding.

    The user's function gets the samples as they are. For the others, texts are tokenized and unused columns left out.
    """

    def __init__(self, head: Head, collate: Collate | None, tokenizer: Any) -> None:
        self._head = head
        self._collate = collate
        self._tokenizer = tokenizer
        self._is_users_own = collate is not None and not _is_from_transformers(collate)
        self.pads_left = getattr(getattr(collate, "tokenizer", None), "padding_side", None) == "left"
        is_padding_collator = not self._is_users_own and type(collate).__name__.endswith(_PADDING_COLLATORS)
        self.is_known_to_pad = is_padding_collator and not self.pads_left

    def __call__(self, samples: list[Any]) -> Any:
        if not self._is_users_own:
            samples = list(map(self._model_inputs, samples))
        batch = (self._collate or self._pad)(samples)
        return dict(batch) if isinstance(batch, Mapping) else batch

    def _model_inputs(self, sample: Any) -> Any:
        if isinstance(sample, str):
            if self._tokenizer is None:
                raise dt.ConfigError("Texts need a tokenizer: give dt.from_transformers one, or tokenize them first.")
            sample = self._tokenizer(sample)
        if not isinstance(sample, Mapping):
            if self._collate:
                return sample
            raise dt.ConfigError(
                f"A sample is a {type(sample).__name__}, and {self._head.name} takes dicts with {self._head.main_input}"
                " and labels. Give it those, or a collate function that makes such a dict, or dt.fit a loss."
            )
        inputs = {name: value for name, value in sample.items() if self._head.takes(name) or name in _LABEL_COLUMNS}
        if not inputs.keys() - {*_LABEL_COLUMNS, *self._head.label_names}:
            raise dt.ConfigError(
                f"The samples have {', '.join(map(str, sample))}, and {self._head.name} takes {self._head.main_input}."
                " Put them through its tokenizer or processor first, or give a collate function that does."
            )
        return inputs

    def _pad(self, samples: list[Any]) -> dict[str, torch.Tensor]:
        """Stack the samples. Those of tokens are padded on the right, and get a mask if they have none."""
        columns = {
            "labels" if name in _LABEL_COLUMNS else name: [_as_tensor(sample[name]) for sample in samples]
            for name in samples[0]
        }
        if "input_ids" in columns and self._head.takes("attention_mask"):
            columns.setdefault("attention_mask", list(map(torch.ones_like, columns["input_ids"])))
        padding = {"input_ids": getattr(self._head.config, "pad_token_id", None) or 0, "labels": IGNORED}
        batch = {}
        for name, values in columns.items():
            if len({value.shape for value in values}) == 1:
                batch[name] = torch.stack(values)
            elif all(value.ndim == 1 and not value.is_floating_point() for value in values):
                batch[name] = pad_sequence(values, batch_first=True, padding_value=padding.get(name, 0))
            else:
                raise dt.ConfigError(f"The samples' {name} differ in shape. Give a collate function that pads them.")
        return batch


def _as_tensor(value: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise dt.ConfigError(f"A sample holds {value!r:.60}, where the model takes numbers.") from None


def _is_from_transformers(collate: Collate | None) -> bool:
    return getattr(collate, "__module__", "").startswith("transformers.")

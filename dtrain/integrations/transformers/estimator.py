"""An estimator for a transformers model."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

import dtrain as dt
from dtrain.integrations.transformers import generation
from dtrain.integrations.transformers.batches import Collate, make_data
from dtrain.integrations.transformers.head import Head, has_own_forward, loss_and_logits


class _Settings(dt.Settings):
    group_by_length: bool = dt.setting(True, "Cut each step into passes of like length, if the model's loss allows.")
    max_new_tokens: int | None = dt.setting(
        None, f"The most that predict generates (default: the model's, or {generation.DEFAULT_NEW_TOKENS}).", ge=1
    )
    batch_size: int = 8
    clip_norm: float | None = 1.0


class _SettingsWithOptimizer(_Settings):
    """With the optimizer and the schedule of Hugging Face's Trainer, for a user who brings none."""

    optim: str = "AdamW"
    lr_initial: float = 5e-5
    lr_curve: list[Any] = [["linear", 0, "rest"]]  # noqa: RUF012 (pydantic copies a default)
    weight_decay: float | None = 0.0
    decay_norms: bool = False


def from_transformers(
    model: Any, train_set: Any = None, valid_set: Any = None, *, collate: Collate | None = None, tokenizer: Any = None
) -> type[dt.Estimator]:
    """Make an estimator class of a Hugging Face model, for `dt.Trainer`, `dt.main` and `dt.sweep`.

    Its settings default to those of Hugging Face's Trainer, but for the number of epochs. `predict` gives logits or
    generated text, and `export` writes a folder for `from_pretrained`.

    Args:
        model: A transformers model with a head, or a peft model around one. Each build starts from the weights that
            it has now, on a copy of it.
        train_set: Samples that are dicts, in anything that `dt.data.Data` takes, or a whole `Data`. A run that has
            trained needs none for `predict` and `export`.
        valid_set: The samples to validate on, likewise.
        collate: Joins samples into a dict, as transformers' collators do. By default tokens are padded on the right.
        tokenizer: Encodes and decodes texts for `predict`, and is exported with the model. By default the collator's.
    """
    if isinstance(train_set, dt.data.Data) and not (valid_set is None and collate is None):
        raise dt.ConfigError("The training set is a Data. Put valid_set and collate in there.")
    base: Any = _estimator(model, train_set, valid_set, collate, tokenizer)

    class Copying(base):
        def build_model(self) -> nn.Module:
            return copy.deepcopy(model)

    Copying.__name__ = base.__name__
    Copying.made_from = type(model), model.config.to_dict(), getattr(model, "peft_config", None), _code_of(collate)
    return Copying


def _code_of(collate: Collate | None) -> Any:
    """A function as it is. Of an object, its class and its plain options, since its tokenizer changes with use."""
    if not hasattr(collate, "tokenizer"):
        return collate
    return type(collate), {name: each for name, each in vars(collate).items() if isinstance(each, int | float | str)}


def estimator_for_fit(
    model: Any, train_set: Any, valid_set: Any, *, loss: Any, collate: Collate | None, has_optimizer: bool
) -> type[dt.Estimator] | None:
    """The estimator that trains the model in place, or None if it is a module like any other, with a loss outside."""
    if loss is not None or (has_own_forward(model) and collate is None and not Head(model).label_names):
        return None
    estimator = _estimator(model, train_set, valid_set, collate, tokenizer=None)
    if has_optimizer:
        estimator.Settings = _Settings
    return estimator


def _estimator(model: Any, train_set: Any, valid_set: Any, collate: Collate | None, tokenizer: Any) -> Any:
    if not hasattr(model, "main_input_name"):
        raise dt.ConfigError(f"Give a transformers model, as from_pretrained returns it, and not {model!r:.60}.")
    head = Head(model)
    if tokenizer is None:
        tokenizer = getattr(collate, "tokenizer", None)

    class Transformers(dt.Estimator):
        Settings = _SettingsWithOptimizer

        def build_data(self) -> dt.data.Data:
            if isinstance(train_set, dt.data.Data):
                return train_set
            return make_data(head, train_set, valid_set, collate, tokenizer, self.ctx.group_by_length)

        def build_model(self) -> nn.Module:
            return model

        def build_metrics(self) -> list[str]:
            _refuse_unused_settings(self.ctx)
            return ["top1", *self.ctx.metrics] if head.picks_a_label else self.ctx.metrics

        def step(self, batch: Any) -> dt.Step:
            inputs = _model_inputs(head, batch)
            loss, logits = loss_and_logits(self.model(**head.options | inputs))
            if loss is None:
                raise _no_loss_error(head, batch)
            return head.step(loss, logits, head.targets(inputs))

        def unpack(self, batch: Any) -> tuple[Any, Any]:
            inputs = _model_inputs(head, batch)
            if head.generates:
                return generation.prompts(head, inputs), inputs.get("labels")
            return {name: value for name, value in inputs.items() if name not in head.label_names}, inputs.get("labels")

        def forward(self, inputs: Any) -> Any:
            if head.generates:
                return generation.generate(self.model, head, tokenizer, inputs, self.ctx.max_new_tokens)
            outputs = self.model(**head.options | inputs)
            return outputs.get("logits", dict(outputs)) if isinstance(outputs, Mapping) else outputs

        def export(self, output: Path) -> None:
            if output.suffix == ".safetensors":
                dt.require("safetensors.torch", "Export").save_model(self.model, output, {"format": "pt"})
                return
            self.model.save_pretrained(output)
            if tokenizer is not None:
                tokenizer.save_pretrained(output)

    Transformers.__name__ = head.name
    return Transformers


def _model_inputs(head: Head, batch: Any) -> dict[str, Any]:
    """The entries of a batch that the model takes."""
    if not isinstance(batch, Mapping):
        raise dt.ConfigError(
            f"A batch is a {type(batch).__name__}, and {head.name} takes a dict with {head.main_input} and labels. Give"
            " a collate function that makes one, or give dt.fit a loss."
        )
    return head.inputs_of(batch)


def _no_loss_error(head: Head, batch: Mapping[str, Any]) -> dt.ConfigError:
    if not head.label_names:
        return dt.ConfigError(
            f"{head.name} has no head, and so no loss. Load it with a class for the task, such as"
            " AutoModelForSequenceClassification, or write an estimator with a step."
        )
    return dt.ConfigError(
        f"{head.name} needs {' and '.join(head.label_names)} for its loss, and a batch has only {', '.join(batch)}."
        " Rename the column of targets, or for a language model give collate=DataCollatorForLanguageModeling(...)."
    )


def _refuse_unused_settings(ctx: Any) -> None:
    for name in ("label_smoothing", "ignore_label"):
        if ctx[name] != dt.Settings.model_fields[name].default:
            raise dt.ConfigError(f"{name} does not apply, since the model computes its own loss. Leave it out.")

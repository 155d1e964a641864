"""What a transformers model takes, and what its loss is a mean over."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import dtrain as dt

IGNORED = -100  # the label that has no loss
# Forward methods take these as **kwargs, from collators that join several samples in one row.
_PACKING_INPUTS = ("shift_labels", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class Head:
    """Describes a model by its task. Of a peft model, that is the task of the model inside."""

    def __init__(self, model: Any) -> None:
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        parameters = _parameters(inner)
        self.has_own_forward = has_own_forward(inner)
        self._takes_any_keyword = self.has_own_forward and _has_kwargs(inner.forward)
        self.name = type(inner).__name__
        self.config = inner.config
        self.main_input = inner.main_input_name
        self.label_names = [name for name in parameters if "label" in name or name.endswith("_positions")]
        self.generates = inner.can_generate()
        self.is_encoder_decoder = self.config.is_encoder_decoder
        self.options = {"use_cache": False} if "use_cache" in parameters else {}  # for a call that is to give a loss
        self._inputs = {*parameters, *_PACKING_INPUTS} if self.main_input in parameters else None
        self._class_names = [cls.__name__ for cls in type(inner).__mro__]
        self.classes = self._find_classes()
        self._shifts_labels = self.generates and not self.is_encoder_decoder and self._skips_first_label(model)

    def takes(self, name: str) -> bool:
        """Whether the model has such an input. One whose forward names none may have any."""
        return self._inputs is None or name in self._inputs or (self._takes_any_keyword and name == "attention_mask")

    def inputs_of(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of a collated batch that the model is given. A user's forward with **kwargs may read any."""
        given = {name: value for name, value in batch.items() if value is not None}
        if "label" in given and "label" not in self.label_names:
            given.setdefault("labels", given.pop("label"))
        return {name: value for name, value in given.items() if self._takes_any_keyword or self.takes(name)}

    def _is(self, *tasks: str) -> bool:
        return any(name.endswith(tasks) for name in self._class_names)

    def _find_classes(self) -> list[str] | None:
        """The names of the labels, for a head that picks one of them."""
        is_single_label = self.config.problem_type in (None, "single_label_classification")
        if not (self._is("Classification") and self.config.num_labels > 1 and is_single_label):
            return None
        return [self.config.id2label[index] for index in range(self.config.num_labels)]

    @property
    def picks_a_label(self) -> bool:
        return bool(self.classes) or self._is("MultipleChoice")

    @property
    def ignores_padding(self) -> bool:
        """Whether a sample's loss is the same however far it is padded, and whichever samples stand beside it.

        An extractive answer's softmax runs over the padding, and the loss that balances experts over the batch. A
        user's own forward may compute any loss, such as one with class weights.
        """
        has_plain_loss = not self.has_own_forward and (self.generates or self._is("Classification", "MaskedLM"))
        balances_experts = getattr(self.config, "output_router_logits", False)
        return self.main_input == "input_ids" and has_plain_loss and not balances_experts

    def _skips_first_label(self, model: Any) -> bool:
        """Whether a decoder shifts its labels. Most do, but not those of BART's family, nor one behind a soft prompt.

        It is asked with a label for the first token alone. If that is skipped, the loss is a mean of nothing.
        """
        if self.main_input != "input_ids" or not self.label_names or model.device.type == "meta":
            return True
        tokens = torch.ones(1, 2, dtype=torch.long, device=model.device)
        labels = torch.tensor([[1, IGNORED]], device=model.device)
        modes = {layer: layer.training for layer in model.modules()}
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                loss, _ = loss_and_logits(model.eval()(input_ids=tokens, labels=labels, **self.options))
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            message = "%s cannot be called with tokens alone (%.200s), so it is taken to shift its labels."
            dt.log.model.info(message, self.name, error)
            return True
        finally:
            for layer, mode in modes.items():
                layer.training = mode
        return loss is None or not loss > 0

    def targets(self, batch: Mapping[str, Any]) -> Tensor | None:
        """The labels, each at the place of the logits that are scored against it."""
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, Tensor):
            return None
        if self._shifts_labels and "shift_labels" not in batch:
            return F.pad(labels[..., 1:], (0, 1), value=IGNORED)
        return labels

    def step(self, loss: Tensor, logits: Any, targets: Tensor | None) -> dt.Step:
        """A batch's loss with its count: the labels that are classes or tokens and not ignored, or else the samples."""
        if targets is None or not isinstance(logits, Tensor):
            count = None if targets is None or not self.generates else (targets != IGNORED).sum()
            return dt.Step(loss, count)
        if targets.is_floating_point():
            self._refuse_undeclared_multi_label()
            return dt.Step(loss, output=logits, target=targets.reshape(logits.shape))
        has_row_per_label = logits.shape[-1] > 1 and logits.shape[:-1].numel() == targets.numel()
        if not (has_row_per_label or self.generates):
            return dt.Step(loss)
        count = (targets != IGNORED).sum()
        step = dt.Step(torch.where(count > 0, loss, 0), count)
        if has_row_per_label:
            step.output = logits.reshape(-1, logits.shape[-1])
            step.target = targets.reshape(-1)
        return step

    def _refuse_undeclared_multi_label(self) -> None:
        if self.classes:
            raise dt.ConfigError(
                f"The labels are floats, and {self.name} picks one of {len(self.classes)} classes. Give whole numbers,"
                ' or make the model with problem_type="multi_label_classification" or "regression".'
            )


def has_own_forward(model: Any) -> bool:
    """Whether a model's forward is the user's, and not that of transformers or peft."""
    return not inspect.unwrap(model.forward).__module__.startswith(("transformers.", "peft."))


def _parameters(model: Any) -> list[str]:
    """The names of forward's arguments. Through **kwargs, a user's forward also takes those of its base classes."""
    forwards = [model.forward]
    if has_own_forward(model) and _has_kwargs(model.forward):
        forwards += [vars(cls)["forward"] for cls in type(model).__mro__ if "forward" in vars(cls)]
    return list(dict.fromkeys(name for forward in forwards for name in inspect.signature(forward).parameters))


def _has_kwargs(forward: Any) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(forward).parameters.values())


def loss_and_logits(outputs: Any) -> tuple[Any, Any]:
    """The two from what a model returns when it is given labels: a ModelOutput, a dict or a tuple."""
    if isinstance(outputs, Mapping):
        return outputs.get("loss"), outputs.get("logits")
    return outputs[0], outputs[1] if len(outputs) > 1 else None

"""What `predict` and `export` need of a run's data, and whether the run's outline of it is enough for that."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from dtrain import log
from dtrain.config.spec import RunSpec
from dtrain.data import Data, Normalize
from dtrain.estimator import Estimator
from dtrain.run import data_outline, identity
from dtrain.run.data_outline import Outline, OutlinedData

_FORWARD = ("unpack", "forward", "pred")
_SCORING = ("criterion", "step", "valid_step")
_READ_BY_DTRAIN = ("table", "image")  # the kinds of data whose files need no collate function


class Inputs(Enum):
    """The kinds of input that a trained model is run on."""

    FILE = auto()  # or a folder, or a DataFrame
    SAMPLES = auto()
    OWN_DATA = auto()  # samples with their own valid_transform and collate
    TRAINING_BATCH = auto()  # or one like it
    NOTHING = auto()  # that the data has any part in


class Needs(NamedTuple):
    """The inputs and the methods that a prediction or an export uses."""

    inputs: Inputs
    methods: tuple[str, ...]  # the estimator's that are called, besides those that build it


def for_predict(source: Any, is_file: bool, loss: bool) -> Needs:
    methods = (*_FORWARD, *_SCORING) if loss else (*_FORWARD, "predict_step", "criterion")
    if is_file:
        return Needs(Inputs.FILE, methods)
    return Needs(Inputs.OWN_DATA if isinstance(source, Data) else Inputs.SAMPLES, methods)


def for_export(has_own_method: bool, traces: bool, has_example: bool) -> Needs:
    if not traces:
        return Needs(Inputs.NOTHING, ("export",) if has_own_method else ())
    return Needs(Inputs.NOTHING if has_example else Inputs.TRAINING_BATCH, _FORWARD)


def stand_in(spec: RunSpec, about: Mapping[str, Any], needs: Needs) -> Data | None:
    """Return a stand-in for the data, or None if `build_data` has to be called. `about` is the checkpoint's."""
    is_known_kind = about.get("kind") in _READ_BY_DTRAIN
    if not (spec.stored and spec.stored.data_outline):  # a run of an earlier format
        if not (is_known_kind and needs.inputs in (Inputs.FILE, Inputs.TRAINING_BATCH)):
            return None
        if about.get("kind") == "image" and "resize" not in about and needs.inputs is Inputs.FILE:
            log.data.warning(
                "This run is too old to say whether it had a valid_transform. Image files go through none."
            )
        return Data(normalize=Normalize(about["mean"], about["std"]) if "mean" in about else None, about=about)
    outline = Outline(**spec.stored.data_outline)
    reason = data_outline.why_data_is_needed(outline, spec.estimator, _methods(spec.estimator, outline, needs))
    if reason := reason or _why_inputs_need_data(outline, needs.inputs, about.get("kind")):
        log.data.info("build_data is called, since %s.", reason)
        return None
    return OutlinedData(outline, about)


def warn_of_other_training_data(spec: RunSpec, estimator: Estimator) -> None:
    """Warn if `build_data` has been called with other samples than the run's, since it may derive things from them."""
    if spec.stored and estimator.data.train and identity.has_other_training_samples(spec.stored, estimator):
        log.data.warning(
            "build_data gives other training samples than the run had. If it derives anything from them, such as a"
            " vocabulary or a mean, the results are wrong: restore the data, or put those values in the data's about."
        )


def _methods(cls: type[Estimator], outline: Outline, needs: Needs) -> tuple[str, ...]:
    """The methods that are called. Without an own `unpack`, a dict may be predicted by `valid_step`."""
    may_score_dicts = "dict" in (outline.batch or {}) and cls.unpack is Estimator.unpack
    scores = may_score_dicts and needs.inputs in (Inputs.SAMPLES, Inputs.OWN_DATA)
    return (*needs.methods, *_SCORING) if scores else needs.methods


def _why_inputs_need_data(outline: Outline, inputs: Inputs, kind: str | None) -> str:
    is_known_kind = kind in _READ_BY_DTRAIN
    transforms_images = kind == "image" and "valid_transform" in outline.functions and not outline.loads_images
    if inputs is Inputs.FILE and transforms_images:
        return "the images go through the data's valid_transform"
    if outline.functions and (inputs is Inputs.SAMPLES or (inputs is Inputs.FILE and not is_known_kind)):
        return f"the inputs go through the data's {' and '.join(outline.functions)}"
    if inputs is Inputs.TRAINING_BATCH and not (is_known_kind or data_outline.has_whole_batch(outline)):
        return "a batch holds more than tensors, and no example is given"
    return ""

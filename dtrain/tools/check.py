"""`check`: a dry run that tests dtrain's promises on the user's own app."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import IterableDataset, Sampler

from dtrain import optim, seeding
from dtrain.cluster import batchnorm
from dtrain.config.spec import RunSpec
from dtrain.data.own_generators import has_own_generator
from dtrain.data.split import Batch
from dtrain.engine import coupling, user_state
from dtrain.engine.derandomizing import derandomized
from dtrain.engine.loop import Loop
from dtrain.engine.preserving import preserved
from dtrain.errors import Diverged, some_of
from dtrain.estimator import all_layers, step_names
from dtrain.metrics.meter import Meter
from dtrain.storage.checkpoints import FILES, Checkpoint

STEPS = 3  # before the checkpoint, and after it. An epoch is cut to two.
FIT_RATES = [1e-4] * 15 + [1e-3] * 60 + [1e-2] * 75
FIT_GAIN, FIT_SECONDS = 0.3, 5.0
TIMED_SECONDS, TIMED_STEPS, LEAST_WAIT = 1.0, 20, 0.01

# Opens a loop with the app's hooks, from its first weights or from a checkpoint, with some settings changed.
Opener = Callable[[Checkpoint | None, dict[str, Any]], AbstractContextManager[Loop]]


class Finding(NamedTuple):
    """One test's result. `passed` is None where it does not apply. `detail` says what it found, and any fix."""

    name: str
    passed: bool | None
    detail: str


@dataclass(frozen=True)
class Check:
    """What `Trainer.check` returns: a Finding for each test. It is true if none failed. Printed, it is the report."""

    findings: list[Finding]

    @property
    def passed(self) -> bool:
        """Whether no test failed."""
        return all(finding.passed is not False for finding in self.findings)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        words = {True: "ok", False: "FAILED", None: "-"}
        lines = [f"{words[passed]:<8}{name:<11}{detail}" for name, passed, detail in self.findings]
        failed = sum(finding.passed is False for finding in self.findings)
        return "\n".join([*lines, f"{failed} of {len(lines)} checks failed." if failed else "All checks passed."])


def check(spec: RunSpec, opened: Opener) -> Check:
    ctx, taken = spec.config.ctx, spec.config.schema.taken
    try:
        with opened(None, {}) as loop:
            batch_size = loop.data.train.batch_size
            findings = [_data(loop), _division(loop), _overfit(loop)]
        short = {key: 2 * batch_size for key in ("limit_train", "limit_valid") if key not in taken}
        findings = [*_resume(opened, short | {"validate_ep": min(1, ctx.validate_ep)}), *findings[1:], findings[0]]
    except Diverged as error:
        return Check([Finding("steps", False, str(error))])
    return Check(findings)


def _resume(opened: Opener, settings: dict[str, Any]) -> Iterator[Finding]:
    """Train across the end of an epoch, and again from a checkpoint in the middle of one."""
    with opened(None, settings) as loop, _noting_gradients(loop) as reached:
        outside = _outside_state(loop)
        before = outside()
        loop.run(STEPS)
        checkpoint = _through_a_file(loop.state.capture({"settings": {}}, list))
        loop.run(STEPS)
        valid = loop.evaluator.validate() if loop.data.valid else {}
        unbroken, fingerprint = _weights(loop), loop.data.train.fingerprint()
        suspects = [name for name, mark in outside().items() if before.get(name, mark) != mark]
        unsavable = loop.hooks.attributes.unsavable if loop.hooks.attributes else {}
        drawing = [name for name, part in loop.data.parts.items() if _is_unseeded(part)]
        saved = list(checkpoint["state"]["ranks"][0]["hooks"]["attributes"]["places"])
        gradients = _gradients(loop, reached)
    yield Finding("steps", True, f"{2 * STEPS} steps" + " and a validation" * bool(valid) + " ran.")
    with opened(checkpoint, settings) as loop:
        loop.run(STEPS)
        apart = [name for name, value in _weights(loop).items() if not torch.equal(value, unbroken.get(name, value))]
        other_data = len({fingerprint, loop.data.train.fingerprint()} - {""}) > 1
    if other_data:
        cause = "build_data gives other samples each time. Seed what splits or shuffles them."
    elif unsavable:
        what = some_of([f"{name} is {kind}" for name, kind in unsavable.items()])
        cause = f"{what}, which cannot be saved. {user_state.FIX}"
    elif suspects:
        cause = f"{some_of(suspects)} changed, and is not saved. Keep it on the estimator or a hook."
    elif drawing:
        cause = f"{some_of(drawing)} has a generator of its own, which is not seeded in a stream or a sampler."
        cause += " Draw from torch's, numpy's or Python's global functions, such as torch.rand."
    else:
        cause = "Look for state in a closure, a clock, or an unseeded generator. On a GPU, set deterministic."
    if apart or other_data or unsavable:
        yield Finding(
            "resume", False, f"A resume gives other weights, first in {apart[0]}. {cause}" if apart else cause
        )
    else:
        yield Finding("resume", True, "A resume gives the same bits." + f" It restores {some_of(saved)}." * bool(saved))
    yield gradients


def _is_unseeded(part: Any) -> bool:
    """A map-style set's and a transform's own generators are seeded, and so is a sampler's `generator`."""
    samples = isinstance(part, Sampler) and getattr(part, "generator", None) is None
    return (samples or isinstance(part, IterableDataset)) and has_own_generator(part, 1)


def _through_a_file(checkpoint: Checkpoint | None) -> Checkpoint:
    assert checkpoint
    torch.save({name: checkpoint[name] for name in FILES}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _weights(loop: Loop) -> dict[str, Tensor]:
    return {
        name: param.detach().to("cpu", copy=True) for name, param in loop.state.estimator.named_parameters().items()
    }


def _outside_state(loop: Loop) -> Callable[[], dict[str, Any]]:
    """A look at the places where state is easily kept and never saved: the app's globals, and its classes."""
    estimator = loop.state.estimator
    objects = [estimator, *all_layers(estimator), *loop.hooks.hooks]
    kinds = {
        kind
        for own in objects
        for kind in type(own).__mro__
        if kind.__module__.split(".")[0] not in ("torch", "dtrain", "builtins")
    }
    modules = {
        sys.modules[kind.__module__]
        for kind in type(estimator).__mro__
        if kind in kinds and kind.__module__ in sys.modules
    }
    places = {f"The class attribute {kind.__name__}.": kind for kind in kinds}
    spaces = [*places.items(), *(("The global ", module) for module in modules)]
    return lambda: {
        f"{at}{name}": repr(value)
        for at, space in spaces
        for name, value in list(vars(space).items())
        if name[:2] != "__"
    }


@contextmanager
def _noting_gradients(loop: Loop) -> Iterator[set[Tensor]]:
    reached: set[Tensor] = set()
    trained = (param for param in loop.state.estimator.named_parameters().values() if param.requires_grad)
    handles = [param.register_post_accumulate_grad_hook(reached.add) for param in trained]
    try:
        yield reached
    finally:
        for handle in handles:
            handle.remove()


def _gradients(loop: Loop, reached: set[Tensor]) -> Finding:
    trained = {name: p for name, p in loop.state.estimator.named_parameters().items() if p.requires_grad}
    groups = [set(optim.parameters(optimizer)) for optimizer in loop.state.optimizers.values()]
    waiting = set[Tensor]().union(
        *(group for group in groups if len(groups) > 1 and not group & reached)
    )  # its turn may come later
    if orphans := [name for name, param in trained.items() if not any(param in group for group in groups)]:
        fix = "Give them to one, or freeze them with requires_grad_(False)."
        return Finding("gradients", False, f"No optimizer has {some_of(orphans)}. {fix}")
    if idle := [name for name, p in trained.items() if p not in reached and p.grad is None and p not in waiting]:
        fix = "Look for a layer that is never called, a detach or a no_grad; if that is meant, name them in freeze."
        return Finding("gradients", False, f"No gradient reaches {some_of(idle)}. {fix}")
    if hidden := _unregistered(loop):
        fix = "Keep them in an nn.ModuleList or nn.ModuleDict."
        return Finding("gradients", False, f"The layers in {some_of(hidden)} are never trained or saved. {fix}")
    return Finding("gradients", True, f"All {len(trained)} trainable parameters get one.")


def _unregistered(loop: Loop) -> list[str]:
    """The attributes of modules that hold trainable layers in a plain list or dict."""
    estimator = loop.state.estimator
    known, found = set(estimator.named_parameters().values()), []
    for name, layer in estimator.model.named_modules(prefix="model"):
        for key, value in vars(layer).items():
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
            params = (param for item in items if isinstance(item, nn.Module) for param in item.parameters())
            found += [f"{name}.{key}"] * any(param.requires_grad and param not in known for param in params)
    return found


def _first_batch(loop: Loop, passes: int) -> Batch:
    loop.data.set_accumulate(passes)
    with closing(loop.data.train.read()) as batches:
        return next(batches)


def _division(loop: Loop) -> Finding:
    """Compare the gradient of a batch with that of the same batch in twice as many passes."""
    estimator, passes = loop.state.estimator, loop.steering.ctx.accumulate
    found = coupling.examine(estimator)
    if found.gathers or found.carried or loop.steering.builtin("allow_coupling"):
        why = (
            "uses dt.gather" if found.gathers else f"carries {found.carried}" if found.carried else "may couple samples"
        )
        return Finding("division", None, f"The step {why}, so it cannot take accumulate and stay the same.")
    if found.coupled:
        return Finding("division", False, f"{found.coupled}. {coupling.FIX}")
    if optim.has_own_zero_grad(loop.state.optimizers.values()):
        return Finding("division", None, "The optimizer works on more than the batch's gradient.")
    batches = [_first_batch(loop, count) for count in (passes, passes, 2 * passes)]
    if batches[0].samples != batches[2].samples or len(batches[0].passes) == len(batches[2].passes):
        return Finding("division", None, "The data makes batches that cannot be divided.")
    params, norms = (
        estimator.named_parameters(),
        [layer for layer in all_layers(estimator) if isinstance(layer, batchnorm.KINDS) and layer.training],
    )

    def gradients(batch: Batch, seed: int) -> dict[str, Tensor]:
        assert loop.hooks.attributes
        loop.hooks.attributes.reset()
        with derandomized(estimator), loop.hooks.attributes.generators_seeded(seed):
            seeding.seed(seed, estimator.device)
            grads: dict[str, Tensor] = {}
            for name in step_names(estimator):
                loop.runner.compute_gradients(batch, name, Meter({}))
                grads |= {
                    key: param.grad.to_dense().double() for key, param in params.items() if param.grad is not None
                }
            return grads

    whole, again, divided = map(gradients, batches, range(3))
    note = " BatchNorm's statistics are those of each pass, though." * bool(norms)
    if any(not whole[name].allclose(again[name], 1e-4, 1e-7) for name in whole):
        return Finding(
            "division", True, f"The step is random, and its loss is alike for a batch and for its parts.{note}"
        )
    scale = torch.stack([grad.norm() for grad in whole.values()]).norm()
    gaps = {name: float((grad - divided.get(name, 0)).norm() / scale) for name, grad in whole.items()}
    worst = max(gaps, key=lambda name: gaps[name])
    if gaps[worst] > (2e-3 if loop.steering.ctx.precision == "fp32" else 0.1):
        fault = f"Dividing a batch changes the gradient of {worst} by {gaps[worst]:.1%}. Does padding reach the loss?"
        return Finding("division", False, f"{fault} {coupling.FIX}")
    return Finding("division", True, f"Dividing a batch gives the same gradient.{note}")


def _overfit(loop: Loop) -> Finding:
    """With an optimizer of its own, so that it tries the model and the loss, whatever the rate."""
    estimator = loop.state.estimator
    if step_names(estimator) != [""]:
        return Finding("overfit", None, "Named optimizers may work against each other.")
    batch, meter = _first_batch(loop, loop.steering.ctx.accumulate), Meter({})
    with torch.compiler.set_stance("force_eager"), _SoftmaxWatch() as softmax:
        loop.runner.compute_gradients(batch, "", Meter({}))
    if softmax.seen:
        return Finding("overfit", False, "Cross-entropy is given probabilities, not raw scores: remove the softmax.")
    adam = torch.optim.Adam([param for param in estimator.named_parameters().values() if param.requires_grad])
    losses, deadline = list[float](), perf_counter() + FIT_SECONDS
    for rate in FIT_RATES:
        loop.runner.compute_gradients(batch, "", meter)
        losses.append(meter.latest_values().get("loss", 0.0))
        meter.steps += 1
        gain, late = (losses[0] - min(losses)) / (abs(losses[0]) or 1), perf_counter() > deadline
        if gain >= (FIT_GAIN / 10 if late else FIT_GAIN) or not losses[0]:
            return Finding(
                "overfit",
                True,
                f"The loss of one batch falls from {losses[0]:.4g} to {min(losses):.4g} in {len(losses)} steps.",
            )
        if late and len(losses) < FIT_RATES.index(FIT_RATES[-1]):
            return Finding("overfit", None, f"{len(losses)} steps took {FIT_SECONDS:.0f} s, and are too few to tell.")
        for param in optim.parameters(adam):
            param.grad = None if param.grad is None else param.grad.to_dense()
        adam.param_groups[0]["lr"] = rate
        adam.step()
    dead = [name for name, p in estimator.named_parameters().items() if p.grad is not None and not p.grad.any()]
    where = f"The gradient of {some_of(dead)} is zero. " * bool(dead)
    fix = "Check that the inputs are scaled and reach the model, and that its last activation can give the targets."
    return Finding(
        "overfit", False, f"The loss of one batch only falls from {losses[0]:.4g} to {min(losses):.4g}. {where}{fix}"
    )


class _SoftmaxWatch(TorchFunctionMode):
    """Notes whether any cross-entropy inside, the criterion's or the step's own, is given probabilities."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.cross_entropy and (scores := args[0]).ndim > 1 and scores.numel():
            self.seen |= bool(scores.min() >= 0 and ((scores.float().sum(1) - 1).abs() < 1e-2).all())
        return func(*args, **(kwargs or {}))


def _data(loop: Loop) -> Finding:
    """With the loader as the run has it, but without the hooks or any update."""
    waited = worked = 0.0
    with preserved(loop.state.estimator), closing(loop.data.train.read()) as batches:
        asked, steps = perf_counter(), 0
        for steps, batch in enumerate(batches):
            got = perf_counter()
            for name in step_names(loop.state.estimator):
                loop.runner.compute_gradients(batch, name, meter := Meter({}))
                meter.drain()  # which waits for the device
            if steps:  # the first has the cost of starting in it
                waited, worked = waited + got - asked, worked + perf_counter() - got
            asked = perf_counter()
            if steps >= TIMED_STEPS or waited + worked > TIMED_SECONDS:
                break
    if loop.hooks.attributes:
        loop.hooks.attributes.reset()
    if not steps:
        return Finding("data", None, "An epoch has only one step.")
    share = f"A step waits {waited / steps * 1e3:.1f} ms for data, {waited / (waited + worked):.0%} of its time."
    slow = waited > 2 * worked and waited / steps > LEAST_WAIT
    return Finding("data", not slow, f"{share} {loop.data.advice()}".strip() if slow else share)

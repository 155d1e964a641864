"""`check`: a dry run that tests dtrain's promises on the user's own app."""

import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtrain import optim
from dtrain.checkpointing import state_roots, user_state
from dtrain.checkpointing.capture import capture_in_memory
from dtrain.cluster import batchnorm
from dtrain.config.spec import RunSpec
from dtrain.data.fingerprint.fingerprints import compare
from dtrain.data.splits.base import Batch
from dtrain.data.splits.steps_only import NoData
from dtrain.engine.loop import Loop
from dtrain.errors import Diverged, join_names
from dtrain.estimator import all_layers, has_own_optimize, step_names
from dtrain.metrics.meter import Meter
from dtrain.probes import coupling
from dtrain.probes.division import MAX_TESTED_PASSES
from dtrain.probes.outside_state import OutsideState
from dtrain.progress import Progress
from dtrain.state import walker
from dtrain.storage.checkpoints import Checkpoint
from dtrain.tools import check_compiled
from dtrain.update import Objective

STEPS = 3  # before the checkpoint, and after it. An epoch is cut to two.
UNKNOWN_LENGTH = 100_000  # steps, of a run or an epoch that does not tell
FIT_RATES = [1e-4] * 15 + [1e-3] * 60 + [1e-2] * 75
FIT_GAIN = 0.3  # the share by which the loss of one batch has to fall
FIT_SECONDS = 5.0
TIMED_SECONDS = 1.0
TIMED_STEPS = 20
MIN_WAIT = 0.01  # seconds for each batch, below which the data is not called slow

# Opens a loop with the app's hooks, from its first weights or from a checkpoint, with some settings changed.
Opener = Callable[[Checkpoint | None, dict[str, Any]], AbstractContextManager[Loop]]


class Finding(NamedTuple):
    """One test's result. `passed` is None where it does not apply. `detail` says what it found, and any fix."""

    name: str
    passed: bool | None
    detail: str


@dataclass(frozen=True)
class Check:
    """The result of `Trainer.check`: a Finding for each test. It is true if none failed. Printed, it is the report."""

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
    """Run every test, on loops that `opened` opens."""
    eager = {"compile": False}
    try:
        with opened(None, eager) as loop:
            batch_size = loop.data.train.batch_size
            late = _progress_at_end(loop)
            overfit = _check_overfit(loop)
            data = _check_data_speed(loop)
        short_epochs = {
            key: 2 * batch_size for key in ("limit_train", "limit_valid") if key not in spec.config.schema.shadowed
        }
        short_epochs["validate_ep"] = min(1, spec.config.ctx.validate_ep)
        findings = [*_check_across_an_epoch(opened, short_epochs | eager, late), overfit, data]
        if spec.config.ctx.compile:
            findings.append(_check_compiled(opened, short_epochs))
    except Diverged as error:
        return Check([Finding("steps", False, str(error))])
    return Check(findings)


def _progress_at_end(loop: Loop) -> Progress:
    """The progress at the run's last step, as far as that can be told."""
    step = max(1, loop.steering.rates.extent.total or UNKNOWN_LENGTH) - 1
    return replace(loop.progress, step=step, epoch=step // (loop.data.train.num_batch or UNKNOWN_LENGTH))


def _check_across_an_epoch(opened: Opener, settings: dict[str, Any], late: Progress) -> Iterator[Finding]:
    """Train across the end of an epoch, and again from a checkpoint in the middle of one."""
    with opened(None, settings) as loop, _noting_gradients(loop) as reached:
        loop.run(STEPS)
        checkpoint = _through_a_file(capture_in_memory(loop.state))
        loop.run(STEPS)
        valid = loop.evaluator.validate() if loop.data.valid else {}
        unbroken = _weights(loop)
        fingerprint = loop.data.train.fingerprint()
        unsavable = loop.state.app.attributes.unsavable if loop.state.app.attributes else {}
        saved = list(checkpoint["state"]["ranks"][0]["hooks"]["attributes"]["places"])
        gradients = _check_gradients(loop, reached)
        division = _check_division(loop, late)
    yield Finding("steps", True, f"{2 * STEPS} steps and a validation ran." if valid else f"{2 * STEPS} steps ran.")
    with opened(checkpoint, settings) as loop:
        loop.run(STEPS)
        apart = [name for name, value in _weights(loop).items() if not torch.equal(value, unbroken.get(name, value))]
        other_data = compare(fingerprint, loop.data.train.fingerprint()).same is False
        cause = ""
        if other_data:
            cause = "build_data gives other samples each time. Seed what splits or shuffles them."
        elif unsavable:
            what = join_names([f"{name} is {kind}" for name, kind in unsavable.items()])
            cause = f"{what}, which cannot be saved. {user_state.UNSAVABLE_ADVICE}"
        elif apart:
            cause = _unsaved_state(loop)
    if cause:
        lead = f"A resume gives other weights, first in {apart[0]}. " if apart else ""
        yield Finding("resume", False, lead + cause)
    else:
        restored = f" It restores {join_names(saved)}." if saved else ""
        yield Finding("resume", True, f"A resume gives the same bits.{restored}")
    yield gradients
    yield division


def _check_compiled(opened: Opener, settings: dict[str, Any]) -> Finding:
    """Take the same steps compiled and eagerly, with the same random numbers."""
    outcomes = []
    for is_compiled in (False, True):
        with opened(None, settings | {"compile": is_compiled}) as loop:
            if compiler := loop.engine.runtime.compiler:
                compiler.eager_rng = True
            outcomes.append(_take_steps(loop))
            precision = loop.steering.ctx.precision
    assert compiler
    if differs := check_compiled.difference(outcomes[1], outcomes[0], precision):
        return Finding("compile", False, f"{differs} Set compile = no.")
    if not (compiler.has_begun and compiler.limit.level):
        return Finding("compile", None, compiler.describe() if compiler.has_begun else "The shapes keep changing.")
    return Finding("compile", True, f"{compiler.describe()} It agrees with eager mode.")


def _take_steps(loop: Loop) -> check_compiled.Outcome:
    before = _weights(loop)
    losses = []
    for _ in range(2 * STEPS):
        loop.run(1)
        losses.append(loop.losses[-1])
    changes = {name: value - before[name] for name, value in _weights(loop).items() if name in before}
    return check_compiled.Outcome(np.array(losses), changes)


def _unsaved_state(loop: Loop) -> str:
    """Name what some more steps change outside the objects that are saved."""
    outside = OutsideState(loop.state.estimator, loop.hooks.hooks)
    loop.run(STEPS)
    if changed := outside.changed():
        return f"{join_names(changed)} changed, and is not saved. Keep it on the estimator or a hook."
    unread = f" dtrain cannot look into {join_names(outside.unreadable)}." if outside.unreadable else ""
    return f"Look for state in a file, a clock, or an unseeded generator. On a GPU, set deterministic.{unread}"


def _through_a_file(checkpoint: Checkpoint | None) -> Checkpoint:
    assert checkpoint
    file = io.BytesIO()
    torch.save(checkpoint, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _weights(loop: Loop) -> dict[str, Tensor]:
    return {
        name: param.detach().to("cpu", copy=True) for name, param in loop.state.estimator.named_parameters().items()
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


def _check_gradients(loop: Loop, reached: set[Tensor]) -> Finding:
    if not reached and isinstance(loop.data, NoData):
        return Finding("gradients", None, f"The first {2 * STEPS} steps make no update.")
    if loop.runner.update_check.forgotten():
        return Finding("gradients", False, "optimize computes gradients, and changes no weights. Call apply_gradients.")
    copies = loop.evaluator.scored.copies().values()  # such as a running average, which needs no gradient
    averaged = {param for copy in copies for param in copy.parameters() if param not in reached}
    named = loop.state.estimator.named_parameters()
    trained = {name: param for name, param in named.items() if param.requires_grad and param not in averaged}
    groups = [set(optim.parameters(optimizer)) for optimizer in loop.state.optimizers.values()]
    # Of several optimizers, one that has had no gradient may have its turn later.
    waiting = {param for group in groups if len(groups) > 1 and not group & reached for param in group}
    if orphans := [name for name, param in trained.items() if not any(param in group for group in groups)]:
        fix = "Give them to one, or freeze them with requires_grad_(False)."
        return Finding("gradients", False, f"No optimizer has {join_names(orphans)}. {fix}")
    if idle := [name for name, p in trained.items() if p not in reached and p.grad is None and p not in waiting]:
        fix = "Look for a layer that is never called, a detach or a no_grad; if that is meant, name them in freeze."
        return Finding("gradients", False, f"No gradient reaches {join_names(idle)}. {fix}")
    if hidden := _unregistered(loop):
        fix = "Keep them in an nn.ModuleList or nn.ModuleDict."
        return Finding("gradients", False, f"The layers in {join_names(hidden)} are never trained or saved. {fix}")
    if later := [name for name, param in trained.items() if param in waiting]:
        return Finding("gradients", None, f"The optimizer of {join_names(later)} has had no turn in {2 * STEPS} steps.")
    return Finding("gradients", True, f"All {len(trained)} trainable parameters get one.")


def _unregistered(loop: Loop) -> list[str]:
    """The places within the model's layers that hold trainable parameters which torch does not know of."""
    estimator = loop.state.estimator
    known = set(estimator.named_parameters().values())
    graph = walker.ObjectGraph(
        {"model": estimator.model},
        walker.WalkRules(state_roots.is_saved_by_dtrain, closures=False),
        {"self": estimator},
    )
    hidden = [param for param in graph.instances(nn.Parameter) if param.requires_grad and param not in known]
    return list(dict.fromkeys(graph.name(param).partition("[")[0] for param in hidden))


def _check_division(loop: Loop, late: Progress) -> Finding:
    """Test as things stand, and with the progress of the run's end, by when any term has warmed up."""
    estimator = loop.state.estimator
    if loop.steering.builtin("allow_coupling"):
        return Finding("division", None, "The step may couple samples, so it cannot take accumulate and stay the same.")
    if isinstance(loop.data, NoData) or not loop.runner.objectives:
        return Finding("division", None, "The step makes its own batches, which are not divided.")
    guard = loop.engine.runtime.division.new_guard()
    now = loop.progress.state_dict()
    guard.objectives = list(dict.fromkeys(loop.runner.objectives))
    for progress, when in ((now, ""), (late.state_dict(), f"As at step {late.step:,}: ")):
        loop.progress.load_state_dict(progress)
        try:
            found = guard.examine(loop.engine.divider.cut.accumulate, MAX_TESTED_PASSES)
        finally:
            loop.progress.load_state_dict(now)
        if found.carried:
            return Finding(
                "division", None, f"The step carries {found.carried}, so it cannot take accumulate and stay the same."
            )
        if found.gathers and found.coupled:
            return Finding(
                "division", None, f"The step uses dt.gather, and cannot take accumulate. {coupling.GATHER_ADVICE}"
            )
        if found.coupled:
            return Finding("division", False, f"{when}{found.coupled}. {coupling.COUPLING_ADVICE}")
        if found.untested:
            return Finding("division", None, f"{when}It is not tested, since {found.untested}")
    if optim.overrides_zero_grad(loop.state.optimizers.values()):
        return Finding("division", None, "The optimizer works on more than the batch's gradient.")
    detail = "Dividing a batch gives the same gradient."
    if found.random:
        detail = "The step is random, and its loss is alike for a batch and for its parts."
    if batchnorm.has_training_layer(all_layers(estimator)):
        detail += " BatchNorm's statistics are those of each pass, though."
    return Finding("division", True, detail)


def _first_batch(loop: Loop) -> Batch:
    with closing(loop.data.train.read()) as batches:
        return next(batches)


def _check_overfit(loop: Loop) -> Finding:
    """Fit one batch, with an Adam of its own, so that the model and the loss are tried whatever the rate."""
    estimator = loop.state.estimator
    if step_names(estimator) != [""]:
        return Finding("overfit", None, "Named optimizers may work against each other.")
    if has_own_optimize(estimator) or isinstance(loop.data, NoData):
        return Finding("overfit", None, "The estimator makes its own updates or batches.")
    batch = _first_batch(loop)
    meter = Meter({})
    with torch.compiler.set_stance("force_eager"), _SoftmaxWatch() as softmax:
        loop.runner.passes.run(Objective(), batch)
    if softmax.seen:
        return Finding("overfit", False, "Cross-entropy is given probabilities, not raw scores: remove the softmax.")
    adam = torch.optim.Adam([param for param in estimator.named_parameters().values() if param.requires_grad])
    losses: list[float] = []
    deadline = perf_counter() + FIT_SECONDS
    for rate in FIT_RATES:
        loop.runner.passes.run(Objective(), batch, meter)
        losses.append(meter.latest_values().get("loss", 0.0))
        meter.steps += 1
        gain = (losses[0] - min(losses)) / (abs(losses[0]) or 1)
        out_of_time = perf_counter() > deadline
        if gain >= (FIT_GAIN / 10 if out_of_time else FIT_GAIN) or not losses[0]:
            return Finding(
                "overfit",
                True,
                f"The loss of one batch falls from {losses[0]:.4g} to {min(losses):.4g} in {len(losses)} steps.",
            )
        if out_of_time and len(losses) < FIT_RATES.index(FIT_RATES[-1]):
            return Finding("overfit", None, f"{len(losses)} steps took {FIT_SECONDS:.0f} s, and are too few to tell.")
        for param in optim.parameters(adam):
            param.grad = None if param.grad is None else param.grad.to_dense()
        adam.param_groups[0]["lr"] = rate
        adam.step()
    dead = [name for name, p in estimator.named_parameters().items() if p.grad is not None and not p.grad.any()]
    where = f"The gradient of {join_names(dead)} is zero. " if dead else ""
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


def _check_data_speed(loop: Loop) -> Finding:
    """Time the wait for batches, with the loader as the run has it, but without the hooks or any update."""
    if has_own_optimize(loop.state.estimator) or isinstance(loop.data, NoData):
        return Finding("data", None, "The estimator makes its own updates or batches. `profile` times its steps.")
    waited = worked = 0.0
    with closing(loop.data.train.read()) as batches:
        steps = 0
        asked = perf_counter()
        for steps, batch in enumerate(batches):
            got = perf_counter()
            for name in step_names(loop.state.estimator):
                meter = Meter({})
                loop.runner.passes.run(Objective(None, name), batch, meter)
                meter.drain()  # which waits for the device
            if steps:  # the first has the cost of starting in it
                waited += got - asked
                worked += perf_counter() - got
            asked = perf_counter()
            if steps >= TIMED_STEPS or waited + worked > TIMED_SECONDS:
                break
    if not steps:
        return Finding("data", None, "An epoch has only one step.")
    share = f"A step waits {waited / steps * 1e3:.1f} ms for data, {waited / (waited + worked):.0%} of its time."
    slow = waited > 2 * worked and waited / steps > MIN_WAIT
    return Finding("data", not slow, f"{share} {loop.data.speed_advice()}".strip() if slow else share)

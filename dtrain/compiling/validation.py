"""Compiling a validation's passes, where there are enough of them to pay."""

from collections.abc import Callable
from typing import Any

from dtrain import log
from dtrain.compiling import tracing
from dtrain.compiling.compiler import Level, StepCompiler
from dtrain.compiling.limits import Limits
from dtrain.compiling.programs import CannotCompile
from dtrain.compiling.shapes import Shapes, shapes_of
from dtrain.estimator import Estimator, call_valid_step
from dtrain.metrics.meter import Step
from dtrain.utils import private

MIN_BATCHES = 50  # in a set


class ValidationCompiler:
    """Compiles the passes that have the shapes of their set's first one, as far as training's are compiled.

    That first pass is eager, since it shows which weights are scored. No choice here depends on earlier validations,
    of which the clock may have asked for some, unless compiling has failed.
    """

    def __init__(self, estimator: Estimator, training: StepCompiler) -> None:
        self._estimator = estimator
        self._training = training
        self._limits = Limits()
        self._graphs = training.new_runner(self._limits.add)
        self._has_failed = False
        self._passes = 0

    def for_set(self, batches: int | None) -> Callable[[Any], Step | None]:
        """Return what to call for each pass over a set of so many batches, in place of `valid_step`."""
        pays = self._training.has_begun and (batches or 0) >= MIN_BATCHES
        first_shapes: Shapes | None = None

        def run_pass(inputs: Any) -> Step | None:
            nonlocal first_shapes
            if pays and first_shapes is None:
                first_shapes = shapes_of(inputs)
            elif pays and shapes_of(inputs) == first_shapes:
                return self._run_compiled(inputs)
            return call_valid_step(self._estimator, inputs)

        return run_pass

    def _run_compiled(self, inputs: Any) -> Step | None:
        training = self._training
        if training.limit.level == Level.NOTHING or self._has_failed or self._limits.is_exceeded:
            return call_valid_step(self._estimator, inputs)
        self._passes += 1
        self._limits.begin_step(self._passes)
        training.hooks.refresh()
        if training.limit.level == Level.MODEL:
            with training.model.running(training.hooks.on_layers, self._limits):
                return call_valid_step(self._estimator, inputs)
        training.dynamo.apply()
        try:
            return tracing.run_valid_step(self._graphs.run_passes, self._estimator, inputs, training.hooks.on_layers)
        except Exception as error:
            if not (isinstance(error, CannotCompile) or private.is_compiler_error(error)):
                raise
            self._has_failed = True
            log.valid.info("Validation is not compiled, since valid_step cannot be one graph.", extra=log.NOTICE)
            log.valid.debug("Compiling failed.", exc_info=error)
        return call_valid_step(self._estimator, inputs)

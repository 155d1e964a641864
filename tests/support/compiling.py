"""Watching what is compiled. Most tests run the graphs without Inductor, which takes seconds for each."""

from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

from dtrain.compiling import graph_runner, programs, tracing
from dtrain.utils import private


@dataclass
class Counts:
    traces: int = 0  # by Dynamo
    programs: int = 0  # given to the compiler
    calls: list[str] = field(default_factory=list)  # of programs: "whole", "passes" or "valid"


def forget_compiled_code():
    """As in a new process."""
    torch.compiler.reset()
    programs._compiled.clear()


@contextmanager
def counting(inductor=False):
    counts = Counts()
    compile_, traced_graph, run = torch.compile, tracing.TracedGraph, graph_runner.GraphRunner._run

    def counted_compile(function, options=None, **arguments):
        is_program = options is not None and "cpp_wrapper" in options
        counts.programs += is_program
        return function if is_program and not inductor else compile_(function, options=options, **arguments)

    def counted_trace(module):
        counts.traces += 1
        return traced_graph(module)

    def counted_run(self, graph, call, update):
        result = run(self, graph, call, update)
        counts.calls.append("whole" if update else "passes" if torch.is_grad_enabled() else "valid")
        return result

    forget_compiled_code()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", counted_compile)
        patch.setattr(tracing, "TracedGraph", counted_trace)
        patch.setattr(graph_runner.GraphRunner, "_run", counted_run)
        if not inductor:
            patch.setattr(private, "compile_with_inductor", lambda module, inputs, _: module.forward)
        yield counts
    forget_compiled_code()


class Counted(nn.Linear):
    """A layer with a counter and a branch of its own."""

    calls = 0

    def forward(self, x):
        self.calls += int(self.training)
        return super().forward(x) * (1 + 1 / self.calls if self.calls > 5 else 1)

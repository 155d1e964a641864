"""Counting what each training step reads from the second device."""

from collections import defaultdict
from contextlib import contextmanager
from statistics import median_low
from unittest.mock import patch

from dtrain.engine.step import StepRunner
from dtrain.utils import regions
from support.second_device import host_reads

# The estimators whose own code reads in most steps, and why.
KNOWN_READERS = {
    "BertForSequenceClassification": "transformers looks at the mask",
    "DQN": "it plays the action that the model chooses",
    "FinetuneEstimator": "it picks out the scored tokens, and transformers looks at the mask",
    "Sentiment": "it calls a model of transformers",
    "Translator": "it indexes by a mask",
}


@contextmanager
def counting_reads():
    """Yield the reads of each step, by run. With no sync point before it, a step includes the hooks and its batch."""
    reads = defaultdict(list)
    run = StepRunner.run
    after_last_step = 0

    def counted_run(runner, batch):
        nonlocal after_last_step
        before = after_last_step if runner.meter.steps else host_reads()
        run(runner, batch)
        after_last_step = host_reads()
        if regions.marker:  # a profile waits for the device in order to time it
            return
        estimator = next(cls for cls in type(runner._estimator).__mro__ if cls.__name__ != "Hooked")
        reads[estimator.__name__, id(runner)].append(after_last_step - before)

    with patch.object(StepRunner, "run", counted_run):
        yield reads


def readers(reads):
    """The estimators that read in a typical step, and how often."""
    return {name: median_low(counts) for (name, _), counts in reads.items() if len(counts) > 2 and median_low(counts)}

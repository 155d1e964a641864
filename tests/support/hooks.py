"""Hooks that act at a given step, or take notes."""

import signal
import threading

import dtrain as dt


def hooked(estimator, *hooks):
    """The estimator with these hooks too."""

    class Hooked(estimator):
        def build_hooks(self):
            return [*super().build_hooks(), *hooks]

    return Hooked


class At(dt.Hook):
    """Calls a function with the trainer once so many steps are done, once only."""

    def __init__(self, step, function):
        self.step, self.function = step, function

    def post_step(self, trainer):
        if trainer.phase == "train" and trainer.step == self.step:
            self.step = None
            self.function(trainer)


class Once(At):
    """It has no state that a rollback would put back, so it does not happen again, as a user's deed does not."""

    def state_dict(self):
        return {}


def stop_at(step):
    return At(step, lambda trainer: trainer.command("stop"))


def by_hand(step, *commands):
    """Commands from outside that arrive exactly at a step."""

    def send(trainer):
        for words in commands:
            thread = threading.Thread(target=trainer.command, args=words.split())
            thread.start()
            thread.join()

    return Once(step, send)


class Interrupt(dt.Hook):
    """Sends SIGTERM during the validation at a step."""

    def __init__(self, step):
        self.step = step

    def pre_step(self, trainer):
        if (trainer.phase, trainer.step) == ("valid", self.step):
            signal.raise_signal(signal.SIGTERM)


class Rates(dt.Hook):
    """Notes the optimizer's value of a key at each step."""

    def __init__(self, key="lr"):
        self.key, self.seen = key, {}

    def post_step(self, trainer):
        if trainer.phase == "train":
            self.seen[trainer.step - 1] = trainer.optimizer.param_groups[0][self.key]

"""The line that says what a checkpoint has in it, and how large that is."""

from collections import Counter
from collections.abc import Iterable, Sequence

from rich.filesize import decimal
from torch import Tensor

from dtrain import log
from dtrain.checkpointing.train_state import TrainState
from dtrain.errors import join_names
from dtrain.storage.checkpoints import Checkpoint
from dtrain.utils import nests

NAMED = 6  # of the user's places, the largest first
NOTABLE = 10_000_000  # bytes from which a place that turns up later is named too


class ContentsNotice:
    """Says once what a checkpoint holds. `left_out` are the places that reading the data changes."""

    def __init__(self, left_out: Sequence[str], first_step: int) -> None:
        self._left_out = left_out
        self._first_step = first_step
        self._named: set[str] | None = None

    def announce(self, checkpoint: Checkpoint, state: TrainState) -> None:
        """Log the contents at a start's first save after a step, and later only a large place that is new."""
        if state.progress.step == self._first_step:
            return
        sizes = Counter[str]()
        for hooks in (rank["hooks"] for rank in checkpoint["state"]["ranks"]):
            sizes.update(hooks["attributes"].get("places", {}))
            sizes.update({f"{name}.state_dict()": _bytes(nests.tensors(own)) for name, own in hooks["declared"] if own})
        if self._named is None:
            self._announce_all(checkpoint, state, sizes)
        elif large := {name: size for name, size in sizes.items() if size >= NOTABLE and name not in self._named}:
            log.std.info("A checkpoint now also holds %s.", ", ".join(_listed(Counter(large))))
        self._named = (self._named or set()) | {name for name, size in sizes.items() if size >= NOTABLE}

    def _announce_all(self, checkpoint: Checkpoint, state: TrainState, sizes: Counter[str]) -> None:
        weights = (tensor for module in state.estimator.modules().values() for tensor in module.parameters())
        optimizers = nests.tensors([list(optimizer.state.values()) for optimizer in state.optimizers.values()])
        parts = [f"weights {decimal(_bytes(weights))}", f"optimizer {decimal(_bytes(optimizers))}"]
        if means := state.average.means():
            parts.append(f"average {decimal(_bytes(means.values()))}")
        text = ", ".join([*parts, *_listed(sizes)])
        if self._left_out:
            text += f"; but not {join_names(self._left_out, 3)}, which reading a sample changes"
        log.std.info("A checkpoint holds %s.", text)
        if beside := [f"self.{name}" for name in checkpoint["model"].get("modules", {}) if name != "model"]:
            log.std.info("best_model lacks %s. The model files and best_modules have all.", join_names(beside))


def _listed(sizes: Counter[str]) -> list[str]:
    places = sizes.most_common()
    words = [f"{name} {decimal(size)}" if size >= 1000 else name for name, size in places[:NAMED]]
    if rest := places[NAMED:]:
        words.append(f"{len(rest)} more attributes {decimal(sum(size for _, size in rest))}")
    return words


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum({id(tensor): tensor.numel() * tensor.element_size() for tensor in tensors}.values())

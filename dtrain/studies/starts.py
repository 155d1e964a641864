"""What a trial takes from other runs and files: weights, a parent's state, or steering to replay."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config.config import Config
from dtrain.config.settings import INCIDENTAL
from dtrain.config.sources import APP, DEFAULT
from dtrain.errors import ConfigError
from dtrain.model.finetune import read_weights
from dtrain.state import digest
from dtrain.storage import checkpoints, forks, history
from dtrain.storage.changes import ChangeLog, to_replay


class Start(NamedTuple):
    """The settings that say where a trial starts. Those that a fork is `given` are not its parent's."""

    init_from: Path | None
    fork_from: Path | None
    fork_at: str
    replay: Path | None
    given: tuple[str, ...]

    @classmethod
    def of(cls, config: Config) -> "Start":
        parent, at = config.builtin("fork_from"), config.builtin("fork_at") or "latest"
        given = sorted(key for key in config.values if config.origin(key) not in (DEFAULT, APP))
        own = tuple(key for key in given if key not in (*INCIDENTAL, "model_dir", *config.secrets)) if parent else ()
        return cls(config.ctx.init_from, parent, at, config.ctx.replay, own)

    def digest(self) -> str:
        """Of what they lead to now, or "" if they name nothing. Raises ConfigError if that cannot be read."""
        parts = {}
        try:
            if self.fork_from:
                parts["parent"] = self._parent(self.fork_from)
            elif self.init_from:
                parts["weights"] = digest.of(read_weights(self.init_from), name="init_from")
        except (digest.CannotTell, OSError) as error:
            raise ConfigError(str(error)) from error
        if self.replay:
            parts["replay"] = [(step, str(command)) for step, command in to_replay(self.replay)]
        return digest.of_bytes(json.dumps(parts, sort_keys=True).encode()) if parts else ""

    def _parent(self, folder: Path) -> Any:
        """Its state at a step is known by the way there, which stays the same when the checkpoint is deleted."""
        stored = forks.plan(folder, self.fork_at)
        assert stored.fork
        fork, parent = stored.fork, Path(stored.fork.run)
        losses: dict[int, Any] = {}  # by step
        for message in history.surviving(parent, ("tb",), fork.line):
            losses |= dict(zip(range(message["s"], 0, -1), reversed(message.get("losses", [])), strict=False))
        changes = [(change.step, str(change.command)) for change in ChangeLog(parent).of_line(fork.line, fork.step)]
        inherited = {key: value for key, value in stored.values.items() if key not in (*INCIDENTAL, *self.given)}
        way = [losses.get(step) for step in range(1, fork.step + 1)]
        tree = checkpoints.read_tree(parent)
        kept = tree.along(tree.route(fork.line, fork.step))[-1:] if None in way else []  # the journal has gaps
        weights = [digest.of(read_weights(parent / checkpoints.CHECKPOINTS / info.name)) for info in kept]
        return way, changes, inherited, weights

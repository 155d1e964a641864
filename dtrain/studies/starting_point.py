"""What a trial takes from other runs and files: weights, a parent's state, or steering to replay."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config.config import Config
from dtrain.config.settings import OPERATIONAL_SETTINGS
from dtrain.config.sources import APP, DEFAULT
from dtrain.errors import ConfigError
from dtrain.link.messages import step_losses
from dtrain.model.finetune import read_weights
from dtrain.state import digest
from dtrain.storage import checkpoints, forks, history
from dtrain.storage.changes import ChangeLog, changes_to_replay


class StartingPoint(NamedTuple):
    """The settings that say where a trial starts."""

    init_from: Path | None
    fork_from: Path | None
    fork_at: str
    replay: Path | None
    overridden_keys: tuple[str, ...]  # the settings that a fork is given, and so does not inherit from its parent

    @classmethod
    def from_config(cls, config: Config) -> "StartingPoint":
        fork_from = config.builtin("fork_from")
        fork_at = config.builtin("fork_at") or "latest"
        overridden_keys: tuple[str, ...] = ()
        if fork_from:
            given_keys = sorted(key for key in config.values if config.origin(key) not in (DEFAULT, APP))
            overridden_keys = tuple(
                key for key in given_keys if key not in (*OPERATIONAL_SETTINGS, "model_dir", *config.secrets)
            )
        return cls(config.ctx.init_from, fork_from, fork_at, config.ctx.replay, overridden_keys)

    def digest(self) -> str:
        """Digest the files and runs that the settings name, as they are now. Returns "" if they name nothing.

        Raises ConfigError if one cannot be read.
        """
        parts = {}
        try:
            if self.fork_from:
                parts["parent"] = self._describe_parent(self.fork_from)
            elif self.init_from:
                parts["weights"] = digest.of_object(read_weights(self.init_from), name="init_from")
        except (digest.DigestError, OSError) as error:
            raise ConfigError(str(error)) from error
        if self.replay:
            parts["replay"] = [(step, str(command)) for step, command in changes_to_replay(self.replay)]
        return digest.of_bytes(json.dumps(parts, sort_keys=True).encode()) if parts else ""

    def _describe_parent(self, folder: Path) -> Any:
        """Identify the parent's state at the fork by its history, which outlasts the checkpoint's deletion."""
        stored = forks.plan(folder, self.fork_at)
        assert stored.fork
        fork = stored.fork
        parent = Path(fork.run)

        loss_by_step: dict[int, str] = {}
        for message in history.surviving(parent, ("tb",), fork.line):
            # A step that has a message to itself has more digits there, and the clock decides which steps do.
            loss_by_step |= {step: f"{loss:.6g}" for step, loss in step_losses(message).items()}
        losses = [loss_by_step.get(step) for step in range(1, fork.step + 1)]

        changes = [
            (change.step, str(change.command)) for change in ChangeLog(parent).changes_on_line(fork.line, fork.step)
        ]
        not_inherited = (*OPERATIONAL_SETTINGS, *self.overridden_keys)
        inherited = {key: value for key, value in stored.values.items() if key not in not_inherited}

        tree = checkpoints.read_tree(parent)
        weight_digests = []
        if None in losses:  # the journal has gaps, so the last checkpoint up to the fork has to identify it
            last_checkpoint = tree.along(tree.route(fork.line, fork.step))[-1:]
            weight_digests = [
                digest.of_object(read_weights(parent / checkpoints.CHECKPOINTS / info.name)) for info in last_checkpoint
            ]
        return losses, changes, inherited, weight_digests

"""Writing the sharded tensors of a checkpoint, each rank its own rows, before the chief writes the rest."""

import shutil
from pathlib import Path
from typing import Any

from torch import Tensor

from dtrain.checkpointing.frozen import FrozenWeights
from dtrain.cluster import shards
from dtrain.cluster.local import Cluster
from dtrain.estimator import Estimator
from dtrain.state import digest
from dtrain.storage import references
from dtrain.storage.checkpoints import CHECKPOINTS
from dtrain.storage.tree import FROZEN
from dtrain.utils import nests
from dtrain.utils.files import DRAFT_PREFIX, atomic, writing


class ShardSaver:
    """Owns the folders that have been written for the coming checkpoint. Every rank calls its methods.

    Nothing is copied, so training waits for the disk. Frozen weights are written once, for as long as the ranks stay.
    """

    def __init__(self, estimator: Estimator, cluster: Cluster, folder: Path) -> None:
        self._cluster, self._root = cluster, folder / CHECKPOINTS
        self._sharded = sharded = list(filter(shards.is_sharded, estimator.named_parameters().values()))
        self._watch = FrozenWeights(lambda: [shards.local(param) for param in sharded if not param.requires_grad])
        self.begin()

    def begin(self) -> None:
        self.drafts: dict[str, Path] = {}  # by the name that each takes in the checkpoint
        self.frozen: list[str] = []

    def store(self, name: str, state: Any) -> Any:
        """The state with references in place of its sharded tensors. Only "weights" may be frozen."""
        held = nests.tensors(state) if self._sharded else []
        if not (tensors := list(dict.fromkeys(filter(shards.is_sharded, held)))):
            return state
        places = self._share(tensors) if name == "weights" else {}
        if changing := [tensor for tensor in tensors if tensor not in places]:
            self.drafts[name] = self._write(name, changing)
            places |= {tensor: references.to_shards(name, str(key)) for key, tensor in enumerate(changing)}
        return references.map_values(lambda value: places[value] if shards.is_sharded(value) else value, state)

    def _share(self, tensors: list[Tensor]) -> dict[Tensor, Any]:
        own = dict(self._watch.unchanged())
        by_rank = self._cluster.exchange([own.get(shards.local(tensor)) for tensor in tensors])
        same = {tensor: digests for tensor, *digests in zip(tensors, *by_rank, strict=True) if all(digests)}
        if not same:
            return {}
        name = digest.of(list(same.values())) + ".shards"
        if not self._cluster.from_chief((self._root / FROZEN / name).exists):
            draft = self._write(FROZEN, list(same))
            self._cluster.from_chief(lambda: self._keep(draft, self._root / FROZEN / name))
        self.frozen.append(name)
        return {tensor: references.to_shards(f"../{FROZEN}/{name}", str(key)) for key, tensor in enumerate(same)}

    def _write(self, name: str, tensors: list[Tensor]) -> Path:
        from dtrain.storage import sharded

        draft = self._root / f"{DRAFT_PREFIX}{name}"
        self._cluster.from_chief(lambda: shutil.rmtree(draft, ignore_errors=True))
        sharded.write({str(key): tensor.detach() for key, tensor in enumerate(tensors)}, draft, self._cluster)
        return draft

    def _keep(self, draft: Path, path: Path) -> None:
        with writing(self._root.parent):
            path.parent.mkdir(exist_ok=True)
            with atomic(path, sync=True) as place:
                draft.rename(place)

"""The files at the top of a run folder, such as model_best.pt, which stand for its latest and best checkpoints."""

import shutil
from pathlib import Path

from dtrain.storage import checkpoints
from dtrain.storage.checkpoints import CHECKPOINTS
from dtrain.storage.tree import Info
from dtrain.utils.files import atomic_write, link_or_copy

_PARTS = ("model", "optimizer")
TOP_LEVEL = [f"{part}_{which}.pt" for which in ("latest", "best") for part in _PARTS]


class TopLevelFiles:
    """Keeps the top-level files of a run folder up to date."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sources: dict[str, Info] = {}  # the checkpoint behind each file

    def update(self, latest: Info | None, best: Info | None, assemble: bool = False) -> None:
        """Link each file to its checkpoint's.

        The file of a sharded or mostly frozen model has to be put together, which is slow. Without `assemble` it is
        absent, not out of date.
        """
        for which, info in (("latest", latest), ("best", best)):
            for part in _PARTS:
                self._update_file(self._folder / f"{part}_{which}.pt", part, info, assemble)

    def _update_file(self, path: Path, part: str, info: Info | None, assemble: bool) -> None:
        if info and self._sources.get(path.name) is info:
            return
        self._sources.pop(path.name, None)
        if info and (info.whole or part != "model"):
            link_or_copy(Path(CHECKPOINTS, info.name, f"{part}.pt"), path)
        elif info and assemble:
            self._assemble_model(info, path)
        else:
            path.unlink(missing_ok=True)
            return
        self._sources[path.name] = info

    def _assemble_model(self, info: Info, path: Path) -> None:
        from dtrain.storage.references import write_consolidated

        with atomic_write(path) as draft:
            if self._sources.get("model_latest.pt") is info:
                shutil.copyfile(self._folder / "model_latest.pt", draft)
            else:
                content = checkpoints.read(self._folder / CHECKPOINTS / info.name, ["model"], lazy=True)
                write_consolidated(content["model"], draft)

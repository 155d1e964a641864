"""The Data of a run, from a data module, from the module's own loaders, or from what was given beside it."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from dtrain import log
from dtrain.data import Batches, Data, Zip
from dtrain.data.folds import Fold
from dtrain.errors import ConfigError
from dtrain.integrations.lightning.classes import find_base, overrides


class _LoaderData(Data):
    """The Data of a module's loaders, in which a fold takes the place of the validation loaders.

    Beside them it would change each `dataloader_idx`, and be mixed with them in the module's own metrics.
    """

    def use_fold(self, fold: Fold | None) -> None:
        super().use_fold(fold)
        if fold:
            self.valid_sets = {"": self.valid}


class Loaders:
    """Finds the loaders of each of Lightning's splits: "train", "val", "test" and "predict"."""

    def __init__(self, module: Any, data: Any, valid: Any, test: Any) -> None:
        self._module = module
        self.datamodule = data if find_base(data, "LightningDataModule") else None
        self._data = data if isinstance(data, Data) else None
        if (self.datamodule or self._data) and not (valid is None and test is None):
            raise ConfigError(f"{type(data).__name__} has its own valid and test splits, so give no others beside it.")
        given = {"train": None if self.datamodule else data, "val": valid, "test": test, "predict": test}
        self._given = {split: source for split, source in given.items() if source is not None}
        self.made: dict[str, Any] = {}  # as the module would see them on Lightning's trainer

    def get(self, split: str) -> Any:
        """A split's loader or loaders, or None if nothing provides any. They are made once."""
        if split not in self.made:
            method = f"{split}_dataloader"
            owner = next((each for each in (self.datamodule, self._module) if overrides(each, method)), None)
            if split in self._given or owner is None:
                self.made[split] = self._given.get(split)
            else:
                self.made[split] = getattr(owner, method)()
        return self.made[split]

    def build_data(self, purpose: str) -> Data:
        """The run's Data. Test loaders are made only for the purpose that reads them."""
        if self._data:
            return self._data
        train = self._sources("train")
        if train is None:
            raise ConfigError(
                f"{type(self._module).__name__} has no train_dataloader. Give a LightningDataModule that has one, or a"
                " DataLoader."
            )
        return _LoaderData(train, self._valid(), self._test(purpose))

    def _valid(self) -> Any:
        if overrides(self._module, "validation_step"):
            return self._sources("val")
        if "val" in self._given:
            log.data.warning("%s has no validation_step, so nothing is validated.", type(self._module).__name__)
        return None

    def _test(self, purpose: str) -> Any:
        if purpose not in ("test", "predict"):
            return None
        split = "predict" if purpose == "predict" and self.get("predict") is not None else "test"
        sources = self._sources(split)
        if isinstance(sources, Mapping) and _is_several(self.get(split)):
            raise ConfigError(f"{split}_dataloader gives {len(sources)} loaders, and dtrain reads one {split} set.")
        return sources

    def _sources(self, split: str) -> Any:
        """A split as `Data` takes it."""
        loaders = self.get(split)
        if find_base(loaders, "CombinedLoader"):
            raise ConfigError(
                f"dtrain does not read the CombinedLoader of {split}_dataloader. Give its loaders as a dict or a list."
                " In training, shorter ones then start again, as with max_size_cycle."
            )
        if not _is_several(loaders):
            return loaders if split in self._given else _as_batches(loaders)
        if split == "train":
            return Zip(loaders)
        named = loaders if isinstance(loaders, Mapping) else dict(enumerate(loaders))
        sources = {str(name): _as_batches(loader) for name, loader in named.items()}
        return sources if len(sources) > 1 else next(iter(sources.values()))


def _is_several(loaders: Any) -> bool:
    """Whether this is a list or a dict of loaders, and not one of batches or columns."""
    if not isinstance(loaders, Mapping | list | tuple):
        return False
    members = loaders.values() if isinstance(loaders, Mapping) else loaders
    return any(isinstance(member, DataLoader) for member in members)


def _as_batches(loader: Any) -> Any:
    """Mark an iterable that is no DataLoader as one of ready batches, which is what Lightning takes it for."""
    if loader is None or isinstance(loader, DataLoader):
        return loader
    is_empty = isinstance(loader, list | tuple) and not loader
    return None if is_empty else Batches(loader)

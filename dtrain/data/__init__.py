"""Datasets, and the order, loading and augmentation of their samples.

A sample's way from a map-style Dataset to `step` goes through three files. Start at `MapStyleSplit.read`.

    splits/indexed.py    IndexedSplit.start_epoch     which indices make up each step
    splits/map_style.py  MapStyleSplit.load_batches   for each step, in this process or in a worker:
    reading/pipeline.py    SampleReader.read_passes     seed, read and transform each sample, then collate
                           Pipeline.finish_pass         move to the device, normalize, augment
    splits/map_style.py                               yield a `Batch`, whose passes go to `step`

A pass is a micro-batch: what one call of `step` is given. Two other kinds of split have a `read` of their own:
splits/memory.py slices tensors without reading single samples, and splits/stream.py reads an iterable in order.

mixtures/ makes one training split of several, for `Zip` and `Mix`.

To add a kind of data source, add a branch to `make_split` in sources.py. To add a built-in dataset, subclass `Data`
in sets/.

Beside the way: rng/ seeds each sample, cache/ implements the `cache` setting, and fingerprint/ tells whether the data
of a resumed run is the same.
"""

from dtrain.data.augment import Crop, Cutout, Flip, Mixup
from dtrain.data.data import Data
from dtrain.data.mixtures.declared import Mix, Zip
from dtrain.data.normalize import Normalize
from dtrain.data.rng.draws import Augment, Draws
from dtrain.data.sets.cifar import Cifar10
from dtrain.data.sets.imagenet import ImageNet
from dtrain.data.sets.mnist import Mnist
from dtrain.data.sets.table import Csv
from dtrain.data.sets.text import Text
from dtrain.data.sources import Batches

__all__ = [
    "Augment", "Batches", "Cifar10", "Crop", "Csv", "Cutout", "Data", "Draws", "Flip", "ImageNet", "Mix", "Mixup",
    "Mnist", "Normalize", "Text", "Zip",
]  # fmt: skip

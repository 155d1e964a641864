"""Data sets, and the order, loading and augmentation of their samples."""

from dtrain.data.data import Data
from dtrain.data.draws import Draws
from dtrain.data.mnist import Mnist
from dtrain.data.normalize import Normalize

__all__ = ["Data", "Draws", "Mnist", "Normalize"]

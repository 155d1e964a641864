"""The app and the settings that made the run folders in tests/storage/format1, 2 and 3."""

import torch
from torch import nn

import dtrain as dt

SETTINGS = {"batch_size": 10, "max_ep": 4, "optim": "Adam", "lr_initial": 0.05, "lr_curve": [["cos", 0, "rest"]]}
SETTINGS |= {"average": "ema", "keep": 1, "device": "cpu"}
# The fixtures come from other processors, and Adam magnifies their rounding. A wrong resume is off by 1e-3 or more.
ROUNDING = 1e-5


class App(dt.ClassEstimator):
    def build_data(self):
        x = torch.arange(70 * 3, dtype=torch.float64).square().sin().view(70, 3)
        return dt.data.Data((x[:50], x[:50].argmax(1)), (x[50:], x[50:].argmax(1)))

    def build_model(self):
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.2)).double()

    def build_hooks(self):
        return [dt.Plateau(patience=1, threshold=0.5, factor=0.9)]

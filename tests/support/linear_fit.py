"""A short `dt.fit` of a linear model."""

import torch
from torch import nn

import dtrain as dt
from support.estimators import points

X, Y = points(60)


def fit(outputs, data, **options):
    torch.manual_seed(0)
    return dt.fit(nn.Linear(6, outputs), data, data, **{"max_ep": 2, "batch_size": 10, "lr_initial": 0.1} | options)

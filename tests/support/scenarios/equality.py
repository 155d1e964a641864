"""Runs whose result may not depend on the number of ranks."""

import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import dtrain as dt
from support.estimators import Plain, Tokens, Weighted, points
from support.methods import CachedContrast, FixMatch, MeanTeacher, PackagedSam, PcGrad, Sam
from support.programs import Contrastive


class Branching(Plain):
    """One layer gets a gradient from few samples, and one never. Decay would move them if they were given zeros."""

    def build_model(self):
        return nn.ModuleDict({name: nn.Linear(6, 3).double() for name in ("never", "usual", "rare")})

    def forward(self, x):
        rare = x[:, 2:3] > 1.5
        return self.model.usual(x) + (rare * self.model.rare(x) if rare.any() else 0)


class Normed(Plain):
    """BatchNorm, and weights in the channels-last layout."""

    def build_model(self):
        layers = nn.Unflatten(1, (3, 2, 1)), nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(8, 3)).double().to(memory_format=torch.channels_last)


class NormAndTanh(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


class Activated(Normed):
    def build_model(self):
        model = super().build_model()
        model[2] = NormAndTanh(4).double()
        return model


class RareHead(Plain):
    """More than a bucket of weights after a BatchNorm, and a head that in most steps some rank does not use."""

    norm = nn.BatchNorm1d

    def build_model(self):
        layers = nn.Linear(6, 8), self.norm(8), nn.Tanh(), nn.Linear(8, 1500), nn.Tanh(), nn.Linear(1500, 1500)
        parts = {"trunk": nn.Sequential(*layers), "usual": nn.Linear(1500, 3), "rare": nn.Linear(1500, 3)}
        return nn.ModuleDict(parts).double()

    def forward(self, x):
        rare, features = x[:, 2:3] > 1, self.model.trunk(x)
        return self.model.usual(features) + (rare * self.model.rare(features) if rare.any() else 0)


class Centre(nn.Identity):
    def forward(self, x):
        return x - dt.gather(x).mean(0) if self.training else x


class RareHeadAfterGather(RareHead):
    norm = Centre


class NormedHead(Plain):
    """A head with a BatchNorm takes some of the rows: at times none of a rank's, or of the whole batch."""

    def build_model(self):
        head = nn.Sequential(nn.BatchNorm1d(2), nn.Flatten())
        return nn.ModuleDict({"trunk": nn.Linear(6, 6), "usual": nn.Linear(6, 3), "head": head}).double()

    def forward(self, x):
        rare, features = (x[:, 2] > 1).nonzero()[:, 0], self.model.trunk(x)
        extra = self.model.head(features[rare].unflatten(1, (2, 3)))
        return self.model.usual(features.index_add(0, rare, extra))


class Adversarial(Plain):
    norm = nn.Identity

    def build_model(self):
        judge = nn.Sequential(nn.Linear(2, 8), self.norm(8), nn.Tanh(), nn.Linear(8, 1), nn.Linear(2, 1))
        return {"judge": judge.double(), "maker": nn.Linear(4, 2).double()}

    def build_optimizer(self):
        return {name: dt.optim.build(part, self.ctx) for name, part in self.model.items()}

    def step(self, batch, name):
        real, fake = batch[0][:, :2] + 3, self.model.maker(batch[0][:, 2:])
        assert all(
            param.requires_grad == (key == name) for key, part in self.model.items() for param in part.parameters()
        )
        on_real, on_fake = (self.model.judge[:4](x) + self.model.judge[4](x) for x in (real, fake))
        if name == "maker":
            return nn.functional.softplus(-on_fake).mean() if self.progress.step % 2 else None
        return nn.functional.softplus(-on_real).mean() + nn.functional.softplus(on_fake).mean()

    def valid_step(self, batch):
        return (self.model.maker(batch[0][:, 2:]) - 3).abs().mean()


class Sparse(Plain):
    def build_model(self):
        return nn.Embedding(20, 3, sparse=True).double()

    def forward(self, x):
        return self.model((x[:, 0] * 4 + 10).long().clamp(0, 19))


class Stream(IterableDataset):
    def __init__(self, count, first=0):
        self.count, self.first = count, first

    def __iter__(self):
        return zip(
            *(column[self.first : self.first + self.count] for column in points(200, 0, torch.float64)), strict=True
        )


class Streamed(Plain):
    def build_data(self):
        return dt.data.Data(Stream(53), Stream(21))


class ByLength(Plain):
    """Samples that have to be read, so each rank cuts its own share into passes."""

    def build_data(self):
        train, valid = (TensorDataset(*points(count, count, torch.float64)) for count in (53, 21))
        options = {"transform": lambda x: x + torch.rand(()), "length": lambda pair: pair[0][0].abs()}
        return dt.data.Data(train, valid, collate=torch.utils.data.default_collate, **options)


def spread(output, target):
    """Neither a sum nor indifferent to the order."""
    return (output[:, 0].diff() * target[1:]).median() if len(target) > 1 else 0


class Scored(Plain):
    def build_metrics(self):
        import torchmetrics  # which takes as long as torch, and few jobs need it

        objects = {
            "auroc": torchmetrics.AUROC("multiclass", num_classes=3),
            "kappa": torchmetrics.CohenKappa("multiclass", num_classes=3),
        }
        return {"f1": "f1", "iou": "iou", "top2": "top2", "cross_entropy": "cross_entropy", "spread": spread} | objects


# However many ranks make these, the result is that of one.
EQUAL = {
    "odd_sizes": (Plain, {"batch_size": 7, "valid_samples": 101}),
    "accumulation_and_clipping": (Plain, {"accumulate": 3, "clip_norm": 0.2, "optim": "AdamW"}),
    "empty_shares": (Plain, {"samples": 9, "batch_size": 1, "valid_samples": 1}),
    "short_last_batch": (Plain, {"samples": 22}),
    "token_counts": (Tokens, {"lr_initial": 0.01, "accumulate": 2, "samples": 52}),
    "class_weights": (Weighted, {}),
    "unused_parameters": (Branching, {"weight_decay": 0.1}),
    "synchronised_batchnorm": (Normed, {"sync_bn": True, "samples": 57}),
    "batchnorm_of_few_samples": (Activated, {"samples": 57}),
    "gathered": (Contrastive, {}),
    "unused_head_and_batchnorm": (RareHead, {"samples": 40, "max_ep": 1, "lr_initial": 0.001}),
    "unused_head_and_gather": (RareHeadAfterGather, {"samples": 40, "max_ep": 1, "lr_initial": 0.001}),
    "batchnorm_of_no_rows": (NormedHead, {"samples": 60}),
    "two_optimizers": (Adversarial, {}),
    "sparse_gradients": (Sparse, {"optim": "SparseAdam"}),
    "own_share_by_length": (ByLength, {"batch_size": 25}),
    "stream": (Streamed, {}),
    "metrics": (Scored, {"valid_samples": 101, "valid_size": 8}),
    "metrics_of_few_samples": (Scored, {"valid_samples": 3, "best_metric": "loss"}),
    "averaged": (Plain, {"average": "ema", "schedule": [[1.5, "scale", 0.5]]}),
    "fixmatch": (FixMatch, {}),
    "sam": (Sam, {"accumulate": 2, "clip_norm": 0.2}),
    "packaged_sam": (PackagedSam, {}),
    "pcgrad": (PcGrad, {}),
    "cached_contrast": (CachedContrast, {"accumulate": 2}),
    "cached_contrast_of_few": (CachedContrast, {"accumulate": 4, "samples": 34}),
    "mean_teacher": (MeanTeacher, {}),
    "lbfgs": (Plain, {"optim": "LBFGS", "lr_initial": 0.01, "max_steps": 2}),
}


def equal(name):
    estimator, settings = EQUAL[name]
    return dt.train(estimator, **settings).valid

"""Six programs unlike dtrain's apps. Each is a plain torch loop, and the same as an estimator."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dtrain as dt
from support.devices import DEVICE

EPOCHS = 3


def loader(dataset, size, kind=DataLoader, **options):
    return kind(dataset, size, generator=torch.Generator(), **options)


def seeded(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class Program(dt.Estimator):
    class Settings(dt.Settings):
        max_ep: int = EPOCHS
        data_format: str = "channels_first"
        device: str = DEVICE

    def build_optimizer(self):
        return torch.optim.Adam(self.named_parameters().values(), 0.01)


# A language model with truncated backpropagation through time.

TEXT = torch.tensor(list(b"the quick brown fox jumps over the lazy dog. " * 16))[:644].view(4, -1)
WINDOWS = TEXT.unfold(1, 17, 16).transpose(0, 1).flatten(0, 1)  # in order, a batch of four goes on from the last


class CharRnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(128, 16), nn.LSTM(16, 32, batch_first=True), nn.Linear(32, 128)
        self.drop = nn.Dropout(0.1)

    def forward(self, tokens, hidden):
        output, hidden = self.rnn(self.embed(tokens), hidden)
        return self.head(self.drop(output)), tuple(part.detach() for part in hidden)


def plain_tbptt():
    model = CharRnn()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(EPOCHS):
        hidden = None
        for (window,) in loader(TensorDataset(WINDOWS), 4):
            logits, hidden = model(window[:, :-1], hidden)
            optimizer.zero_grad()
            F.cross_entropy(logits.flatten(0, 1), window[:, 1:].flatten()).backward()
            optimizer.step()
    return model


class Tbptt(Program):
    def build_data(self):
        return dt.data.Data(loader(TensorDataset(WINDOWS), 4))

    def build_model(self):
        return CharRnn()

    def step(self, batch):
        (window,) = batch
        logits, self.hidden = self.model(window[:, :-1], self.hidden if self.progress.position else None)
        return F.cross_entropy(logits.flatten(0, 1), window[:, 1:].flatten())


# A variational autoencoder whose KL term warms up.

POINTS = TensorDataset(3 * seeded(48, 2) @ seeded(2, 6, seed=1))


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(6, 4), nn.Linear(2, 6)

    def forward(self, x, weight):
        mean, log_var = (self.encoder(x) / 10).chunk(2, 1)
        error = (self.decoder(mean + (log_var / 2).exp() * torch.randn_like(mean)) - x).square().sum(1)
        return (error + weight * (mean.square() + log_var.exp() - log_var - 1).sum(1) / 2).mean()


def plain_vae():
    model, weight = Vae(), 0.0
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(EPOCHS):
        for (x,) in loader(POINTS, 16):
            optimizer.zero_grad()
            model(x, weight).backward()
            optimizer.step()
            weight = min(1.0, weight + 0.15)
    return model


class WarmUp(dt.Hook):
    def post_step(self, trainer):
        if trainer.phase == "train":
            trainer.estimator.weight = min(1.0, trainer.estimator.weight + 0.15)


class WarmedVae(Program):
    weight = 0.0

    def build_data(self):
        return dt.data.Data(loader(POINTS, 16), POINTS)

    def build_model(self):
        return Vae()

    def build_hooks(self):
        return [WarmUp()]

    def step(self, batch):
        return self.model(batch[0], self.weight)


# Contrastive pairs, with a learned temperature.

PAIRS = TensorDataset(seeded(48, 6).double(), (seeded(48, 6) @ seeded(6, 5, seed=1)).double())


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.scale = nn.Linear(6, 4), nn.Linear(5, 4), nn.Parameter(torch.ones(()))

    def forward(self, a, b):
        return F.normalize(self.left(a)) * self.scale.exp(), F.normalize(self.right(b))


def info_nce(left, right):
    return F.cross_entropy(left @ right.T, torch.arange(len(left), device=left.device))


def plain_contrastive():
    model = Towers().double()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(EPOCHS):
        for a, b in loader(PAIRS, 16):
            optimizer.zero_grad()
            info_nce(*model(a, b)).backward()
            optimizer.step()
    return model


class Contrastive(Program):
    def build_data(self):
        return dt.data.Data(loader(PAIRS, 16), PAIRS[:19])  # of three in the last batch, which is one rank's alone

    def build_model(self):
        return Towers().double()

    def step(self, batch):
        return info_nce(*map(dt.gather, self.model(*batch)))


# A detector of torchvision's, scored by mAP.


def scene(number):
    left, top = 4 + 5 * (number % 3), 4 + 6 * (number % 2)
    image = torch.zeros(3, 32, 32)
    image[:, top : top + 14, left : left + 14] = 1
    return image, {"boxes": torch.tensor([[left, top, left + 14.0, top + 14]]), "labels": torch.tensor([1])}


def scenes(size):
    return loader(
        [scene(number) for number in range(6)], size, collate_fn=lambda batch: tuple(zip(*batch, strict=True))
    )


def detector():
    from torchvision.models import detection
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone = nn.Sequential(nn.Conv2d(3, 8, 5, 4, 2), nn.ReLU())
    backbone.out_channels = 8
    anchors = AnchorGenerator(((14,),), ((1.0,),))
    return detection.RetinaNet(backbone, 2, min_size=32, max_size=32, anchor_generator=anchors, score_thresh=0.001)


def plain_detection():
    model = detector()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(EPOCHS):
        for images, targets in scenes(2):
            optimizer.zero_grad()
            sum(model(images, targets).values()).backward()
            optimizer.step()
    return model


class Detection(Program):
    class Settings(Program.Settings):
        best_metric: str = "box/map"
        best_mode: str = "max"

    def build_data(self):
        return dt.data.Data(scenes(2), scenes(3))

    def build_model(self):
        return detector()

    def build_metrics(self):
        from torchmetrics.detection import MeanAveragePrecision

        return {"box": MeanAveragePrecision()}

    def step(self, batch):
        return sum(self.model(*batch).values())

    def valid_step(self, batch):
        return dt.Step(output=self.model(batch[0]), target=list(batch[1]))


# A classifier of graphs, from PyTorch Geometric.


def graphs():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    def ring(number):
        nodes = torch.arange(3 + number % 5)
        edges = torch.stack([nodes, nodes.roll(1)])
        return Data(x=seeded(len(nodes), 4, seed=number) + number % 2, edge_index=edges, y=torch.tensor([number % 2]))

    return loader([ring(number) for number in range(24)], 8, DataLoader)


class Gcn(nn.Module):
    def __init__(self):
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.conv, self.head = GCNConv(4, 8), nn.Linear(8, 2)

    def forward(self, batch):
        from torch_geometric.nn import global_mean_pool

        return self.head(global_mean_pool(self.conv(batch.x, batch.edge_index).relu(), batch.batch))


def plain_graphs():
    model = Gcn()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(EPOCHS):
        for batch in graphs():
            optimizer.zero_grad()
            F.cross_entropy(model(batch), batch.y).backward()
            optimizer.step()
    return model


class Graphs(Program, dt.ClassEstimator):
    def build_data(self):
        return dt.data.Data(graphs(), graphs())

    def build_model(self):
        return Gcn()

    def unpack(self, batch):
        return batch, batch.y


# A physics-informed network for u' = -u with u(0) = 1. A generator of its own jitters the points.

GRID = TensorDataset(torch.linspace(0, 2, 48)[:, None])


def field():
    return nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))


def residual(model, t):
    u = model(t := t.clone().requires_grad_())
    (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
    return (slope + u).square().mean() + (model(t.new_zeros(1, 1)) - 1).square().mean()


def plain_pinn():
    model, jitter = field(), torch.Generator().manual_seed(1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(EPOCHS):
        for (t,) in loader(GRID, 16):
            optimizer.zero_grad()
            residual(model, t + torch.rand(t.shape, generator=jitter) / 24).backward()
            optimizer.step()
    return model


class Pinn(Program):
    def build_data(self):
        return dt.data.Data(loader(GRID, 16), GRID)

    def build_model(self):
        self.jitter = torch.Generator().manual_seed(1)
        return field()

    def step(self, batch):
        return residual(self.model, batch[0] + torch.rand(batch[0].shape, generator=self.jitter).to(self.device) / 24)

    def valid_step(self, batch):
        return {"mae": (self.model(batch[0]) - (-batch[0]).exp()).abs().mean()}


PROGRAMS = {
    Tbptt: plain_tbptt,
    WarmedVae: plain_vae,
    Contrastive: plain_contrastive,
    Detection: plain_detection,
    Graphs: plain_graphs,
    Pinn: plain_pinn,
}

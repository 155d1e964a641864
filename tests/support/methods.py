"""Training methods that are more than a loss, as estimators. tests/engine/test_optimize.py has their plain loops."""

import copy
import random
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dtrain as dt
from support.devices import DEVICE
from support.estimators import Plain, points

RHO = 0.05


def perturb(params):
    """Move the weights up their gradient, and return them as they were."""
    before = [param.detach().clone() for param in params]
    norm = torch.stack([param.grad.norm() for param in params]).norm()
    with torch.no_grad():
        for param in params:
            param += RHO * param.grad / norm
    return before


@torch.no_grad()
def put_back(params, values):
    for param, value in zip(params, values, strict=True):
        param.copy_(value)


class Sam(Plain):
    def optimize(self, batch):
        params = list(self.model.parameters())
        self.compute_gradients(batch)
        before = perturb(params)
        self.compute_gradients(batch)
        put_back(params, before)
        self.apply_gradients()


def packaged_sam(params):
    from pytorch_optimizer import SAM

    return SAM(params, torch.optim.SGD, rho=RHO, lr=0.05, momentum=0.9)


class PackagedSam(Plain):
    def build_optimizer(self):
        return packaged_sam(self.model.parameters())


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def regress(model, batch):
    return F.mse_loss(model(batch[0]), -batch[0][:, :3])


def project_conflicts(first, second):
    """PCGrad: the sum of two tasks' gradients, each without its part that opposes the other."""
    dot = sum((a * b).sum() for a, b in zip(first, second, strict=True)).clamp(max=0)
    of_first, of_second = (dot / sum(grad.square().sum() for grad in grads) for grads in (first, second))
    return [a - of_second * b + b - of_first * a for a, b in zip(first, second, strict=True)]


class PcGrad(Plain):
    def optimize(self, batch):
        params = list(self.model.parameters())
        by_task = []
        for task in (classify, regress):
            self.compute_gradients(batch, lambda inputs, task=task: task(self.model, inputs))
            by_task.append([param.grad for param in params])  # not copied, as a plain loop need not
        for param, grad in zip(params, project_conflicts(*by_task), strict=True):
            param.grad = grad
        self.apply_gradients()


class TwoViews(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(dropout), nn.Linear(12, 4))
        self.temperature = nn.Parameter(torch.tensor(2.0))


def contrast(model, batch, gather=dt.gather):
    """InfoNCE with a learnt temperature, a mask from the labels, and a term of each sample's own."""
    x, labels = batch
    own = model.encode(x)
    a, b, labels = gather(F.normalize(own)), gather(F.normalize(model.encode(x.roll(1, 1)))), gather(labels)
    logits = model.temperature * a @ b.T - 0.3 * (labels[:, None] == labels)
    return F.cross_entropy(logits, torch.arange(len(a), device=a.device)) + 0.1 * own.square().mean()


class CachedContrast(Plain):
    class Settings(Plain.Settings):
        samples: int = 56
        batch_size: int = 16
        dropout: float = 0.0

    def build_model(self):
        return TwoViews(self.ctx.dropout).double()

    def step(self, batch):
        return contrast(self.model, batch)


class Agent:
    """The part of DQN that is not the update: it plays CartPole, and remembers."""

    def __init__(self):
        import gymnasium

        self.env = gymnasium.make("CartPole-v1")
        self.observation, _ = self.env.reset(seed=0)
        self.replay = deque(maxlen=100)

    def play(self, model):
        with torch.no_grad():
            best = int(model(torch.tensor(self.observation, device=model[0].weight.device)).argmax())
        action = random.randrange(2) if random.random() < 0.3 else best
        after, reward, ended, cut, _ = self.env.step(action)
        self.replay.append((self.observation, action, reward, after, ended))
        self.observation = self.env.reset()[0] if ended or cut else after

    def sample(self):
        if len(self.replay) <= 10:
            return None
        return [part.to(DEVICE) for part in torch.utils.data.default_collate(random.sample(self.replay, 8))]


def temporal_difference(model, target, batch):
    before, action, reward, after, ended = batch
    with torch.no_grad():
        wanted = reward.float() + 0.9 * target(after).amax(1) * ~ended
    return F.smooth_l1_loss(model(before).gather(1, action[:, None])[:, 0], wanted)


class Dqn(dt.Estimator):
    class Settings(dt.Settings):
        max_steps: int = 150
        lr_initial: float = 0.05
        device: str = DEVICE

    def build_data(self):
        return None

    def build_model(self):
        model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
        self.target = copy.deepcopy(model).requires_grad_(False)
        self.agent = Agent()
        return model

    def optimize(self, batch):
        self.agent.play(self.model)
        if transitions := self.agent.sample():
            self.compute_gradients(transitions)
            self.apply_gradients()
        if self.progress.step % 20 == 0:
            self.target.load_state_dict(self.model.state_dict())

    def step(self, batch):
        return temporal_difference(self.model, self.target, batch)


def fixmatch(model, batch):
    """The loss on the labels, plus that of a strong view on the weak view's confident guesses."""
    weak, strong = batch["unlabelled"]
    with torch.no_grad():
        confidence, guesses = model(weak).softmax(1).max(1)
    consistency = F.cross_entropy(model(strong), guesses, reduction="none") * (confidence > 0.4)
    return classify(model, batch["labelled"]) + consistency.mean()


class TwoAugmentations(torch.utils.data.Dataset):
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return tuple(self.x[index] + noise * torch.randn(6).double() for noise in (0.05, 0.5))


class FixMatch(Plain):
    def build_data(self):
        labelled = DataLoader(TensorDataset(*points(15, 0, torch.float64)), 6, shuffle=True)
        unlabelled = DataLoader(TwoAugmentations(points(100, 2, torch.float64)[0]), 18, shuffle=True)
        return dt.data.Data({"labelled": labelled, "unlabelled": unlabelled}, points(21, 1, torch.float64))

    def step(self, batch):
        return fixmatch(self.model, batch)

    def valid_step(self, batch):
        return classify(self.model, batch)


class MeanTeacher(Plain):
    class Settings(Plain.Settings):
        average: str = "ema"
        average_decay: float = 0.7

    def step(self, batch):
        x, y = batch
        output = self.model(x)
        return F.cross_entropy(output, y) + F.mse_loss(output, self.averaged_model(x.flip(1)))

"""A GPT of two small blocks, and an estimator for it."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn

import dtrain as dt
from support.estimators import Plain


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), nn.MultiheadAttention(width, 2, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(dropout), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        x = x + self.attention(normed := self.norm(x), normed, normed, attn_mask=causal, need_weights=False)[0]
        return x + self.mlp(x)


class Gpt(nn.Module):
    """With tied weights, a scalar, and sizes that no number of ranks divides."""

    def __init__(self, width, dropout):
        super().__init__()
        self.embed, self.head = nn.Embedding(13, width), nn.Linear(width, 13, bias=False)
        self.head.weight, self.scale = self.embed.weight, nn.Parameter(torch.tensor(0.3))
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(3))

    def reset_parameters(self):
        nn.init.constant_(self.scale, 0.3)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.scale


def sentences(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 60, (count,), generator=generator).tolist()
    return [(torch.arange(length) * (1 + length % 3)) % 12 + 1 for length in lengths]


def padded(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


class Text(dt.Estimator):
    """The loss is a mean over tokens. In float64 and without dropout, the ranks must not matter."""

    class Settings(Plain.Settings):
        samples: int = 21
        valid_samples: int = 5
        max_ep: int = 2
        optim: str = "AdamW"
        lr_initial: float = 0.01
        opt_eps: float | None = 1e-4  # or the rounding of a gradient that should be 0 would move its weight
        clip_norm: float | None = 0.5
        width: int = 10
        dropout: float = 0.0
        wide: bool = True
        on_meta: bool = False
        by_length: bool = False

    def build_data(self):
        train, valid = sentences(self.ctx.samples, 0), sentences(self.ctx.valid_samples, 1)
        return dt.data.Data(train, valid, collate=padded, length=len if self.ctx.by_length else None)

    def build_model(self):
        with torch.device("meta") if self.ctx.on_meta else nullcontext():
            return Gpt(self.ctx.width, self.ctx.dropout).to(torch.float64 if self.ctx.wide else torch.float32)

    def step(self, batch):
        logits, targets = self.model(batch[:, :-1]), batch[:, 1:]
        return dt.Step(F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=0), (targets > 0).sum())

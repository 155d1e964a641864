"""A small transformer on the bytes of a text file: python apps/language_model.py -c configs/language_model.ini"""

import codecs
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dtrain as dt

START = 256  # the token before a sample's first byte
PAD = -100  # the target of a position beyond a sample's end
SAMPLES = 3  # that the model writes for the dashboard
SAMPLE_BYTES = 80
TEMPERATURE = 0.8


class Transformer(nn.Module):
    """A causal transformer that gives the logits of the next byte at each position."""

    def __init__(self, width: int, depth: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(257, width)  # the bytes and START
        self.places = nn.Embedding(context, width)  # the positional embedding
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 32, 4 * width, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        for embedding in (self.tokens, self.places):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        x = self.tokens(tokens) + self.places.weight[:length]
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


class Samples(dt.Hook):
    """Shows some text that the model writes, after each validation. The draws are the same each time."""

    @torch.no_grad()
    def post_epoch(self, trainer: dt.Trainer) -> None:
        if trainer.phase != "valid":
            return
        generator = torch.Generator().manual_seed(0)
        tokens = torch.full((SAMPLES, 1), START)
        for _ in range(min(trainer.ctx.context, SAMPLE_BYTES)):
            logits = trainer.model(tokens.to(trainer.estimator.device))[:, -1]
            chances = (logits.float().cpu() / TEMPERATURE).softmax(1).nan_to_num(1.0)
            tokens = torch.cat([tokens, chances.multinomial(1, generator=generator)], 1)
        trainer.show("samples", "\n\n".join(bytes(row).decode(errors="replace") for row in tokens[:, 1:].tolist()))


class LanguageModelEstimator(dt.Estimator):
    class Settings(dt.Settings):
        text: Path | None = dt.setting(None, "The text file (default: the language reference that comes with Python).")
        context: int = dt.setting(128, "The most bytes in a sample.", ge=2)
        width: int = dt.setting(128, "The width of the model.", ge=32, multiple_of=32)
        depth: int = dt.setting(2, "Its number of blocks.", ge=1)

    def build_data(self) -> dt.data.Data:
        """Cut each paragraph into samples, which so differ in length, and hold out the last twentieth."""
        source = self.ctx.text
        context = self.ctx.context
        if source and not source.is_file():
            raise dt.ConfigError(f"text = {source}: there is no such file.")
        text = source.read_bytes() if source else "\n\n".join(topics.values()).encode()
        text = text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        paragraphs = re.split(rb"\n\s*\n", text)
        pieces = [paragraph[i : i + context] for paragraph in paragraphs for i in range(0, len(paragraph), context)]
        if len(pieces) < 20:
            raise dt.ConfigError(f"text = {source}: it is too short to hold any of it out.")
        padded = bytearray().join(piece.ljust(context) for piece in pieces)
        tokens = torch.frombuffer(padded, dtype=torch.uint8).view(-1, context)
        lengths = torch.tensor([len(piece) for piece in pieces])
        cut = len(pieces) - len(pieces) // 20
        return dt.data.Data((tokens[:cut], lengths[:cut]), (tokens[cut:], lengths[cut:]))

    def build_model(self) -> nn.Module:
        return Transformer(self.ctx.width, self.ctx.depth, self.ctx.context)

    def build_hooks(self) -> list[dt.Hook]:
        return [Samples()]

    def forward(self, inputs: Tensor) -> Tensor:
        """The scores of each byte, given those before it."""
        return self.model(F.pad(inputs[:, :-1].long(), (1, 0), value=START))

    def step(self, batch: Any) -> dt.Step:
        tokens = batch[0].long()
        lengths = batch[1]
        logits = self.forward(tokens)
        targets = tokens.masked_fill(torch.arange(tokens.shape[1], device=self.device) >= lengths[:, None], PAD)
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PAD)
        return dt.Step(loss, count=lengths.sum())  # a mean over tokens, however the batch is divided


if __name__ == "__main__":
    dt.main(LanguageModelEstimator)

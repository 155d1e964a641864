"""A text or JSON Lines file as a data set for a causal language model."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dtrain import log
from dtrain.config.context import with_ctx
from dtrain.data.data import Data
from dtrain.data.sets.table import hold_out
from dtrain.data.sets.text_file import ChatMessage, Record, read_records
from dtrain.errors import ConfigError

IGNORED = -100  # the target where there is no loss, as cross_entropy has it

Sample = tuple[Tensor, Tensor]  # tokens, and for each the one that follows it, or IGNORED
Labelled = tuple[list[int], list[int]]  # tokens, and each again if it is to be learnt, or IGNORED


class Text(Data):
    """A text or JSON Lines file, as batches of (tokens, targets) for a causal language model.

    A target is the token that follows, or -100 in a prompt and in the padding, which comes last. Each step is cut into
    passes of like length. A record that cannot be read is refused with its line. Arguments that are left out come from
    the settings.

    Args:
        tokenizer: The model's, from transformers.
        text: The file to train on: paragraphs, or JSON objects with a text, a prompt and its answer, or messages.
        valid_text: A file to validate on.
        valid_fraction: Without `valid_text`, the share of the records that is validated on.
        max_length: The most tokens in a sample. A longer plain text makes several, and any other record loses its end.
        use_template: Whether prompts go through the tokenizer's chat template, if it has one. Messages need it.
        encoding: Such as "cp1252". By default UTF-8, with or without a byte-order mark.
        random_seed: Chooses the records of `valid_fraction`.
        **options: Those of `Data`, such as `batch_size`.
    """

    @with_ctx
    def __init__(
        self,
        tokenizer: Any,
        text: Path | str | None = None,
        *,
        valid_text: Path | str | None = None,
        valid_fraction: float = 0.1,
        max_length: int = 1024,
        use_template: bool = True,
        encoding: str | None = None,
        random_seed: int = 0,
        **options: Any,
    ) -> None:
        if not text:
            raise ConfigError("Set text to a text file or a JSON Lines file.")
        if not 0 <= valid_fraction < 1:
            raise ConfigError(f"valid_fraction = {valid_fraction}: it should be at least 0 and less than 1.")
        if max_length < 2:
            raise ConfigError(f"max_length = {max_length}: a sample needs 2 tokens or more.")
        if tokenizer.eos_token_id is None:
            raise ConfigError(f"The tokenizer of {tokenizer.name_or_path} has no eos_token. Is it a causal model?")
        self.tokenizer, self.max_length = tokenizer, max_length
        self._templated = use_template and bool(tokenizer.chat_template)

        train = self._read(text, encoding)
        valid = self._read(valid_text, encoding) if valid_text else []
        if valid_fraction and not valid_text:
            if len(train) < 2:
                raise ConfigError(
                    f"{text} has one record to learn from, so none can be held out. Part its paragraphs by blank"
                    " lines, give valid_text, or set valid_fraction = 0."
                )
            held = hold_out(np.zeros(len(train), np.int64), max(valid_fraction, 1 / len(train)), random_seed)
            train, valid = ([train[row] for row in np.flatnonzero(rows)] for rows in (~held, held))
        self.train_samples, self.valid_samples = ([s for own in split for s in own] for split in (train, valid))
        super().__init__(self.train_samples, self.valid_samples or None, collate=_padded, length=_length, **options)

    def prompts(self, count: int) -> list[tuple[list[int], list[int]]]:
        """The first validation samples, as the tokens of a prompt and those that follow. A plain text is halved."""
        parts = []
        for tokens, targets in self.valid_samples[:count]:
            end = int((targets != IGNORED).nonzero()[0]) or len(tokens) // 2
            answer = takewhile(lambda token: token != IGNORED, targets[end:].tolist())
            parts.append((tokens[: end + 1].tolist(), list(answer)))
        return parts

    def _read(self, path: Path | str, encoding: str | None) -> list[list[Sample]]:
        """The samples of each record that gives any."""
        kept, limit = [], f"max_length = {self.max_length}"
        empty, cut, lost, rejected = list[str](), list[str](), list[str](), list[str]()
        for record in read_records(path, encoding):
            if record.rejected:
                rejected.append(record.place)
                continue
            whole = list(self._tokenized(record))
            parts = (part for labelled in whole for part in self._fitted(labelled, bool(record.text)))
            if samples := list(filter(None, map(_sample, parts))):
                kept.append(samples)
            if not samples:
                (lost if any(map(_sample, whole)) else empty).append(record.place)
            elif record.messages and any(len(tokens) > self.max_length for tokens, _ in whole):
                cut.append(record.place)
        if not kept:
            cause = f"every answer begins after {limit} tokens. Raise that" if lost else "it has no text or no answers"
            if rejected and not (lost or empty):
                cause = "every answer is marked as false"
            raise ConfigError(f"{path} has nothing to learn from: {cause}.")
        for places, what in (
            (empty, "with no text or no answer are left out"),
            (rejected, "whose answer is marked as false are left out"),
            (lost, f"whose answer begins after {limit} tokens are left out"),
            (cut, f"of over {limit} tokens lose their end"),
        ):
            if places:
                log.data.warning("Records %s: %d, the first in %s.", what, len(places), places[0])
        return kept

    def _tokenized(self, record: Record) -> Iterator[Labelled]:
        if record.text.strip():
            yield (tokens := self._ended(record.text)), tokens
        elif record.messages and self._templated:
            yield from self._conversation(record)
        elif record.is_pair:
            *before, answer = (message["content"] for message in record.messages)
            prompt = "\n\n".join(before)
            if answer.strip():
                seam = "" if prompt[-1:].isspace() or answer[0].isspace() else "\n"
                tokens = self._ended(prompt + seam + answer)
                start = _shared(self.tokenizer.encode(prompt, verbose=False), tokens)
                yield tokens, [IGNORED] * start + tokens[start:]
        elif record.messages:
            raise ConfigError(
                f"{record.place}: messages need a chat template. Choose a model that has one, with use_template on, or"
                " give a prompt and a completion."
            )

    def _conversation(self, record: Record) -> Iterator[Labelled]:
        """One sample, unless the template rewrites an answer once it is history, as some do with reasoning."""
        tokens, labels = list[int](), list[int]()
        for turn, message in enumerate(record.messages):
            is_answer = turn and message["role"] == "assistant" and turn in record.learnt
            if not (is_answer and (message["content"].strip() or "tool_calls" in message)):
                continue
            longer = self._rendered(record, record.messages[: turn + 1], prompting=False)
            if longer[: len(tokens)] != tokens:
                yield tokens, labels
                labels = []
            start = max(len(labels), _shared(self._rendered(record, record.messages[:turn], prompting=True), longer))
            tokens, labels = longer, labels + [IGNORED] * (start - len(labels)) + longer[start:]
        yield tokens, labels

    def _rendered(self, record: Record, messages: Sequence[ChatMessage], prompting: bool) -> list[int]:
        try:
            text = self.tokenizer.apply_chat_template(
                list(messages), tools=record.tools, add_generation_prompt=prompting, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ConfigError(f"{record.place}: the model's chat template refuses it: {error}") from None
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _ended(self, text: str) -> list[int]:
        tokens, end = self.tokenizer.encode(text, verbose=False), self.tokenizer.eos_token_id
        return tokens if tokens[-1:] == [end] else [*tokens, end]

    def _fitted(self, labelled: Labelled, is_plain: bool) -> Iterator[Labelled]:
        """The parts of a plain text overlap by a token, so that each is a target once."""
        tokens, labels = labelled
        for start in range(0, len(tokens) - 1, self.max_length - 1) if is_plain else [0]:
            yield tokens[start : start + self.max_length], labels[start : start + self.max_length]


def _shared(prompt: list[int], whole: list[int]) -> int:
    """Where the answer begins. A token that spans the seam is the answer's."""
    pairs = enumerate(zip(prompt, whole, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(prompt), len(whole)))


def _sample(labelled: Labelled) -> Sample | None:
    """Up to the last target, if there is any."""
    tokens, labels = labelled
    last = next((place for place in reversed(range(len(labels))) if labels[place] != IGNORED), 0)
    return (torch.tensor(tokens[:last]), torch.tensor(labels[1 : last + 1])) if last else None


def _length(sample: Sample) -> int:
    return len(sample[0])


def _padded(samples: list[Sample]) -> Sample:
    tokens, targets = map(list, zip(*samples, strict=True))
    return pad_sequence(tokens, batch_first=True), pad_sequence(targets, batch_first=True, padding_value=IGNORED)

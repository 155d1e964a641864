"""A text or JSON Lines file as a dataset for a causal language model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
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


@dataclass
class _Omissions:
    """The locations of the records that are left out or cut short, by the reason."""

    empty: list[str] = field(default_factory=list)  # no text or no answer
    rejected: list[str] = field(default_factory=list)  # the answer is marked as false
    answer_too_late: list[str] = field(default_factory=list)  # it begins after `max_length`
    truncated: list[str] = field(default_factory=list)

    def explain_all_omitted(self, limit: str) -> str:
        """Return a clause on why a file has no record to learn from."""
        if self.answer_too_late:
            return f"every answer begins after {limit} tokens. Raise that"
        if self.rejected and not self.empty:
            return "every answer is marked as false"
        return "it has no text or no answers"

    def warn(self, limit: str) -> None:
        for locations, what in (
            (self.empty, "with no text or no answer are left out"),
            (self.rejected, "whose answer is marked as false are left out"),
            (self.answer_too_late, f"whose answer begins after {limit} tokens are left out"),
            (self.truncated, f"of over {limit} tokens lose their end"),
        ):
            if locations:
                log.data.warning("Records %s: %d, the first in %s.", what, len(locations), locations[0])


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
        **options: The arguments of `Data`, such as `batch_size`.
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
        self.tokenizer = tokenizer
        self.max_length = max_length
        self._uses_template = use_template and bool(tokenizer.chat_template)

        train = self._read_samples(text, encoding)
        valid = self._read_samples(valid_text, encoding) if valid_text else []
        if valid_fraction and not valid_text:
            if len(train) < 2:
                raise ConfigError(
                    f"{text} has one record to learn from, so none can be held out. Part its paragraphs by blank"
                    " lines, give valid_text, or set valid_fraction = 0."
                )
            held_out = hold_out(np.zeros(len(train), np.int64), max(valid_fraction, 1 / len(train)), random_seed)
            valid = [train[index] for index in np.flatnonzero(held_out)]
            train = [train[index] for index in np.flatnonzero(~held_out)]
        self.train_samples = [sample for samples in train for sample in samples]
        self.valid_samples = [sample for samples in valid for sample in samples]
        options.setdefault("groups", [record for record, samples in enumerate(train) for _ in samples])
        super().__init__(
            self.train_samples, self.valid_samples or None, collate=_pad_batch, length=_sample_length, **options
        )

    def prompts(self, count: int) -> list[tuple[list[int], list[int]]]:
        """Return the first validation samples as the tokens of a prompt and of its answer. A plain text is halved."""
        pairs = []
        for tokens, targets in self.valid_samples[:count]:
            end = int((targets != IGNORED).nonzero()[0]) or len(tokens) // 2
            answer = takewhile(lambda token: token != IGNORED, targets[end:].tolist())
            pairs.append((tokens[: end + 1].tolist(), list(answer)))
        return pairs

    def _read_samples(self, path: Path | str, encoding: str | None) -> list[list[Sample]]:
        """Return the samples of each record that gives any, and warn of the others."""
        kept = []
        omissions = _Omissions()
        for record in read_records(path, encoding):
            if record.rejected:
                omissions.rejected.append(record.location)
                continue
            sequences = list(self._tokenize(record))
            windows = (
                window for labelled in sequences for window in self._fit_to_max_length(labelled, bool(record.text))
            )
            samples = list(filter(None, map(_make_sample, windows)))
            if samples:
                kept.append(samples)
                if record.messages and any(len(tokens) > self.max_length for tokens, _ in sequences):
                    omissions.truncated.append(record.location)
            elif any(map(_make_sample, sequences)):
                omissions.answer_too_late.append(record.location)
            else:
                omissions.empty.append(record.location)
        limit = f"max_length = {self.max_length}"
        if not kept:
            raise ConfigError(f"{path} has nothing to learn from: {omissions.explain_all_omitted(limit)}.")
        omissions.warn(limit)
        return kept

    def _tokenize(self, record: Record) -> Iterator[Labelled]:
        """Yield a record's labelled sequences, at their full length."""
        if record.text.strip():
            tokens = self._encode_with_eos(record.text)
            yield tokens, tokens
        elif record.messages and self._uses_template:
            yield from self._tokenize_conversation(record)
        elif record.is_pair:
            *prompt_parts, answer = (message["content"] for message in record.messages)
            prompt = "\n\n".join(prompt_parts)
            if answer.strip():
                separator = "" if prompt[-1:].isspace() or answer[0].isspace() else "\n"
                tokens = self._encode_with_eos(prompt + separator + answer)
                start = _answer_start(self.tokenizer.encode(prompt, verbose=False), tokens)
                yield tokens, [IGNORED] * start + tokens[start:]
        elif record.messages:
            raise ConfigError(
                f"{record.location}: messages need a chat template. Choose a model that has one, with use_template on,"
                " or give a prompt and a completion."
            )

    def _tokenize_conversation(self, record: Record) -> Iterator[Labelled]:
        """Yield one sequence, or more if the template rewrites an answer once it is history, as with reasoning."""
        tokens: list[int] = []
        labels: list[int] = []
        for turn, message in enumerate(record.messages):
            is_answer = turn > 0 and message["role"] == "assistant" and turn in record.learnt_turns
            if not (is_answer and (message["content"].strip() or "tool_calls" in message)):
                continue
            with_answer = self._apply_template(record, record.messages[: turn + 1], add_generation_prompt=False)
            if with_answer[: len(tokens)] != tokens:
                yield tokens, labels
                labels = []
            prompt = self._apply_template(record, record.messages[:turn], add_generation_prompt=True)
            start = max(len(labels), _answer_start(prompt, with_answer))
            labels = labels + [IGNORED] * (start - len(labels)) + with_answer[start:]
            tokens = with_answer
        yield tokens, labels

    def _apply_template(
        self, record: Record, messages: Sequence[ChatMessage], add_generation_prompt: bool
    ) -> list[int]:
        try:
            text = self.tokenizer.apply_chat_template(
                list(messages), tools=record.tools, add_generation_prompt=add_generation_prompt, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ConfigError(f"{record.location}: the model's chat template refuses it: {error}") from None
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _encode_with_eos(self, text: str) -> list[int]:
        tokens = self.tokenizer.encode(text, verbose=False)
        eos = self.tokenizer.eos_token_id
        return tokens if tokens[-1:] == [eos] else [*tokens, eos]

    def _fit_to_max_length(self, labelled: Labelled, is_plain_text: bool) -> Iterator[Labelled]:
        """Cut a plain text into windows, or truncate any other sequence.

        The windows overlap by a token, so that each token is a target once.
        """
        tokens, labels = labelled
        starts = range(0, len(tokens) - 1, self.max_length - 1) if is_plain_text else [0]
        for start in starts:
            yield tokens[start : start + self.max_length], labels[start : start + self.max_length]


def _answer_start(prompt: list[int], tokens: list[int]) -> int:
    """Return the index of the answer's first token. A token that spans the boundary is the answer's."""
    pairs = enumerate(zip(prompt, tokens, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(prompt), len(tokens)))


def _make_sample(labelled: Labelled) -> Sample | None:
    """Return the tokens and their shifted targets, up to the last target, or None if there is none."""
    tokens, labels = labelled
    last = next((index for index in reversed(range(len(labels))) if labels[index] != IGNORED), 0)
    return (torch.tensor(tokens[:last]), torch.tensor(labels[1 : last + 1])) if last else None


def _sample_length(sample: Sample) -> int:
    return len(sample[0])


def _pad_batch(samples: list[Sample]) -> Sample:
    tokens, targets = map(list, zip(*samples, strict=True))
    return pad_sequence(tokens, batch_first=True), pad_sequence(targets, batch_first=True, padding_value=IGNORED)

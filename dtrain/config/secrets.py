"""Settings that are never stored or shown."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from pydantic import SecretBytes, SecretStr

MASK = "**********"
_NAME = re.compile(
    r"(^|[._])(password|passwd|passphrase|secret|credentials?|token|apikey|(api|access|secret|private|license)_key)$"
)
# The tokens of a vocabulary are no secrets.
_VOCABULARY = re.compile(
    r"(^|[._])(pad|padding|eos|bos|eot|eod|sos|unk|unknown|oov|mask|cls|sep|start|end|stop|blank|space|special|image|img|video"
    r"|audio|placeholder|initializer|prefix|suffix|prompt|response|class|text|word|newline|ignore|think|answer|null)_token$"
)


def named_like_one(key: str) -> bool:
    return bool(_NAME.search(key.lower())) and not _VOCABULARY.search(key.lower())


def text_of(key: str, value: Any) -> str:
    """The secret that a setting holds, or nothing if it holds none."""
    if isinstance(value, SecretStr | SecretBytes):
        secret = value.get_secret_value()
        return secret if isinstance(secret, str) else secret.decode(errors="replace")
    return value if isinstance(value, str) and named_like_one(key) else ""


def masked_words(words: Iterable[str], secrets: Collection[str]) -> list[str]:
    """A command line without them."""
    return [
        MASK if word in secrets else f"{word.partition('=')[0]}={MASK}" if word.partition("=")[2] in secrets else word
        for word in words
    ]

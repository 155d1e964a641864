"""Settings that are never stored or shown."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from pydantic import SecretBytes, SecretStr

from dtrain.log import MASK

_NAME = re.compile(
    r"(^|[._])(password|passwd|passphrase|secret|credential|token|apikey|(api|access|secret|private|license|auth|app|ssh"
    r"|wandb|comet|neptune|hf|openai|anthropic|gemini|google|azure|aws)_key)s?$"
)
_LOGIN = re.compile(r"://[^/@\s:]*:([^/@\s]+)@")  # the password in an address
# The tokens of a vocabulary are no secrets.
_VOCABULARY = re.compile(
    r"(^|[._])(pad|padding|eos|bos|eot|eod|sos|unk|unknown|oov|mask|cls|sep|start|end|stop|blank|space|special|image|img|video"
    r"|audio|placeholder|initializer|prefix|suffix|prompt|response|class|text|word|newline|ignore|think|answer|null)_tokens?$"
)


def named_like_one(key: str) -> bool:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", key).lower()
    return bool(_NAME.search(words)) and not _VOCABULARY.search(words)


def text_of(key: str, value: Any) -> str:
    """The secret that a setting holds, or nothing if it holds none."""
    if isinstance(value, SecretStr | SecretBytes):
        secret = value.get_secret_value()
        return secret if isinstance(secret, str) else secret.decode(errors="replace")
    text = value[0] if isinstance(value, list | tuple) and value and not key.lower().endswith("tokens") else value
    if not isinstance(text, str):
        return ""
    return text if named_like_one(key) else login[1] if (login := _LOGIN.search(text)) else ""


def masked_words(words: Iterable[str], secrets: Collection[str]) -> list[str]:
    """A command line without the values that are or that hold one, or whose flag is named like one."""
    masked, before = [], ""
    for word in words:
        flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        known = any(secret == value or (len(secret) >= 4 and secret in value) for secret in secrets)
        named = value and not value.isdecimal() and named_like_one((flag or before).replace("-", "_"))
        masked.append(flag + equals + MASK if known or named or _LOGIN.search(value) else word)
        before = "" if equals else flag
    return masked

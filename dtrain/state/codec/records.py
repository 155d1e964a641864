"""Restricted pickling of simple values. Secrets are redacted, and filled in again from the reading process's own."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

from dtrain.state.codec import names


def dumps(value: Any, secrets: Mapping[str, str]) -> bytes:
    """Pickle a value, with the secrets redacted in every string and bytes object."""
    pickled = pickle.dumps(value, 4)
    if not any(secret.encode() in pickled for secret in secrets.values()):
        return pickled
    file = io.BytesIO()
    _RedactingPickler(file, secrets).dump(value)
    return file.getvalue()


def loads(pickled: bytes, secrets: Mapping[str, str]) -> Any:
    """Unpickle a value. Raises pickle.UnpicklingError if the pickle names anything that is not safe to call."""
    return _RestrictedUnpickler(io.BytesIO(pickled), secrets).load()


def can_round_trip(value: Any) -> bool:
    """Whether `loads` can read what `dumps` writes for this value."""
    try:
        loads(dumps(value, {}), {})
    except (pickle.PickleError, TypeError):
        return False
    return True


def redact_secrets(text: str, secrets: Mapping[str, str]) -> str:
    """Replace each secret by a placeholder with its name. The longest goes first, since it may contain another."""
    for name, secret in sorted(secrets.items(), key=lambda entry: -len(entry[1])):
        text = text.replace(secret, f"<the secret {name}>")
    return text


def restore_secrets(text: str, secrets: Mapping[str, str]) -> str:
    """Replace each placeholder by the secret of that name."""
    for name, secret in secrets.items():
        text = text.replace(f"<the secret {name}>", secret)
    return text


class _RedactingPickler(pickle.Pickler):
    """Writes each string or bytes object that contains a secret as a persistent id, with the secret redacted."""

    def __init__(self, file: io.BytesIO, secrets: Mapping[str, str]) -> None:
        super().__init__(file, 4)
        self._secrets = secrets

    def persistent_id(self, value: Any) -> Any:
        if type(value) not in (str, bytes):
            return None
        text = value if type(value) is str else value.decode(errors="surrogateescape")
        if not any(secret in text for secret in self._secrets.values()):
            return None
        return type(value) is bytes, redact_secrets(text, self._secrets)


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads only names that are safe to call, and fills the secrets in again."""

    def __init__(self, file: io.BytesIO, secrets: Mapping[str, str]) -> None:
        super().__init__(file)
        self._secrets = secrets

    def find_class(self, module: str, name: str) -> Any:
        if "." in name or not names.is_safe_to_call((module, name)):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)

    def persistent_load(self, key: Any) -> Any:
        is_bytes, stored = key
        text = restore_secrets(stored, self._secrets)
        return text.encode(errors="surrogateescape") if is_bytes else text

"""Plain values as bytes, and back. Secrets are left out, and filled in again from those of the start that reads."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

from dtrain.state.codec import names


def dumps(plain: Any, secrets: Mapping[str, str]) -> bytes:
    pickled = pickle.dumps(plain, 4)
    if not any(secret.encode() in pickled for secret in secrets.values()):
        return pickled
    _Hiding(file := io.BytesIO(), secrets).dump(plain)
    return file.getvalue()


def loads(pickled: bytes, secrets: Mapping[str, str]) -> Any:
    """Raises pickle.UnpicklingError for anything but plain values."""
    return _Restricted(io.BytesIO(pickled), secrets).load()


def survives(value: Any) -> bool:
    try:
        loads(dumps(value, {}), {})
    except (pickle.PickleError, TypeError):
        return False
    return True


def hidden(text: str, secrets: Mapping[str, str]) -> str:
    for name, secret in sorted(secrets.items(), key=lambda entry: -len(entry[1])):
        text = text.replace(secret, f"<the secret {name}>")
    return text


def revealed(text: str, secrets: Mapping[str, str]) -> str:
    for name, secret in secrets.items():
        text = text.replace(f"<the secret {name}>", secret)
    return text


class _Hiding(pickle.Pickler):
    def __init__(self, file: io.BytesIO, secrets: Mapping[str, str]) -> None:
        super().__init__(file, 4)
        self._secrets = secrets

    def persistent_id(self, value: Any) -> Any:
        if type(value) not in (str, bytes):
            return None
        text = value if type(value) is str else value.decode(errors="surrogateescape")
        if not any(secret in text for secret in self._secrets.values()):
            return None
        return type(value) is bytes, hidden(text, self._secrets)


class _Restricted(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, secrets: Mapping[str, str]) -> None:
        super().__init__(file)
        self._secrets = secrets

    def find_class(self, module: str, name: str) -> Any:
        if "." in name or not names.may_be_called((module, name)):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)

    def persistent_load(self, key: Any) -> Any:
        is_bytes, stored = key
        text = revealed(stored, self._secrets)
        return text.encode(errors="surrogateescape") if is_bytes else text

"""link.json: where a run's trainer listens, and the token that it asks for."""

import hmac
import json
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from dtrain.errors import ConfigError
from dtrain.utils.files import replace_file

LINK = "link.json"
TOKEN_VARIABLE = "DTRAIN_TOKEN"  # command lines are visible to every user of a machine; the environment is not


class Link(NamedTuple):
    """The address and the token of a run's datalink."""

    host: str
    port: int
    token: str

    @classmethod
    def parse(cls, address: str, token: str) -> Self:
        """Parse HOST:PORT, with an IPv6 host in brackets."""
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise ConfigError(f"{address} is not an address. Write HOST:PORT, as in 127.0.0.1:7001.")
        return cls(host.strip("[]"), int(port), token)

    @classmethod
    def to_listener(cls, host: str, port: int, token: str) -> Self:
        """The link by which clients reach a listener. One on every address goes by its machine's name."""
        return cls(socket.gethostname() if host in ("", "0.0.0.0", "::") else host, port, token)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read a run's link.json. Raises ConfigError if it is missing or damaged."""
        path = folder / LINK
        try:
            fields = json.loads(path.read_bytes())
            return cls(str(fields["host"]), int(fields["port"]), str(fields["token"]))
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, LookupError, TypeError):
            raise ConfigError(f"{path} is damaged. The run's next start writes it anew.") from None

    def save(self, folder: Path) -> None:
        """Write a run's link.json, which only its owner may read."""
        replace_file(folder / LINK, json.dumps(self._asdict()).encode(), mode=0o600)

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def bind(host: str, port: int, preferred: int = 0) -> socket.socket:
    """A listening socket. A `port` of 0 is any free one, and the `preferred` one if that is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if preferred and not port:
        with suppress(OSError):
            return socket.create_server((host, preferred), family=family)
    return socket.create_server((host, port), family=family)


def tokens_match(given: object, token: str) -> bool:
    """Whether a client has given the right token. The comparison takes constant time."""
    return isinstance(given, str) and hmac.compare_digest(given.encode(errors="replace"), token.encode())

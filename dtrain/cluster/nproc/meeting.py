"""What the chief and its followers tell each other outside the process group, through a store on loopback."""

import socket
import traceback
from datetime import timedelta

import psutil
import torch.distributed as dist
from pydantic import BaseModel

from dtrain.cluster.launch import NPROC_VARIABLE
from dtrain.errors import ConfigError, Error, LostContact, PeerFailed, describe_error

LOOPBACK = "127.0.0.1"
_ARRIVED = "dtrain/arrived"
_FAILURE = "dtrain/failure"


class Failure(BaseModel):
    """The exception that has ended a follower."""

    rank: int
    summary: str
    traceback: str  # empty for an error that dtrain has raised on purpose
    is_config_error: bool

    def as_error(self) -> Error:
        if self.traceback:
            return PeerFailed(f"Rank {self.rank} has failed.\n{self.traceback}")
        return (ConfigError if self.is_config_error else Error)(f"On rank {self.rank}: {self.summary}")


class Meeting:
    """One end of the store. The launcher's rendezvous and the process group's use the same server."""

    def __init__(self, store: dist.TCPStore) -> None:
        self._store = store
        self.port = store.port

    @classmethod
    def host(cls, timeout: float) -> "Meeting":
        """Serve a new store. It is given its socket, since one of its own would listen on every interface."""
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            LOOPBACK,
            port,
            is_master=True,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
        )
        return cls(store)

    @classmethod
    def attend(cls, port: int) -> "Meeting":
        """Connect to the chief's store, and count as arrived."""
        store = dist.TCPStore(LOOPBACK, port)
        store.add(_ARRIVED, 1)
        return cls(store)

    @property
    def arrivals(self) -> int:
        return self._store.add(_ARRIVED, 0)

    def report(self, rank: int, error: BaseException) -> None:
        """Leave an exception for the chief, unless another follower has been first."""
        text = "" if isinstance(error, Error) else "".join(traceback.format_exception(error)).rstrip()
        failure = Failure(
            rank=rank,
            summary=_printable(describe_error(error)),
            traceback=_printable(text),
            is_config_error=isinstance(error, ConfigError),
        )
        self._store.compare_set(_FAILURE, "", failure.model_dump_json())

    @property
    def failure(self) -> Failure | None:
        """The first that a follower has reported."""
        return Failure.model_validate_json(self._store.get(_FAILURE)) if self._store.check([_FAILURE]) else None


def rank_environment(rank: int, size: int, port: int) -> dict[str, str]:
    """The variables that make a process one of the ranks, as torchrun would set them, with all sockets on loopback."""
    interfaces = psutil.net_if_addrs()
    interface = next(name for name in interfaces if any(entry.address == LOOPBACK for entry in interfaces[name]))
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE", NPROC_VARIABLE), str(size)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # so that no rank starts a server of its own
    }


def is_loss_of_a_rank(error: BaseException) -> bool:
    """Whether an error says only that another rank has failed. FSDP's collectives raise the back end's own."""
    return isinstance(error, LostContact | PeerFailed | dist.DistError) or "gloo/transport" in str(error)


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()

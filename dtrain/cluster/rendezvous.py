"""How the ranks of torch.distributed find each other, before there is a process group."""

import os
import socket
import subprocess
import time
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

from dtrain.errors import ConfigError

# Under srun, each step of each job derives its port from its ids.
_FIRST_PORT = 15000
_PORT_COUNT = 15000
_PORTS_PER_JOB = 16

_DISCARD_PORT = 9
_LOOPBACK_PREFIX = "127."


def set_master_from_slurm() -> None:
    """Set MASTER_ADDR to the first node of this Slurm step, and MASTER_PORT to the step's port, unless they are set."""
    step = int(os.environ["SLURM_JOB_ID"]) * _PORTS_PER_JOB + int(os.environ.get("SLURM_STEP_ID", 0))
    os.environ.setdefault("MASTER_PORT", str(_FIRST_PORT + step % _PORT_COUNT))
    if "MASTER_ADDR" not in os.environ:
        command = ["scontrol", "show", "hostnames", os.environ.get("SLURM_STEP_NODELIST", "")]
        try:
            os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
        except (OSError, subprocess.CalledProcessError, IndexError) as error:
            raise ConfigError(f"scontrol could not name the job's first node ({error}). Set MASTER_ADDR.") from None


def fresh_prefix_store(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A view of the store under a prefix that all ranks agree on, and that no earlier start has used.

    torchrun's store may outlive a restart, with dead ranks' addresses in it, and its hosts count restarts separately.
    So the chief numbers this start, and tells the others. Each asks under a new ticket, where no old answer can lie.
    """
    prefix = _announce_prefix(store, size, timeout) if rank == 0 else _request_prefix(store)
    return dist.PrefixStore(prefix, store)


def _request_prefix(store: dist.Store) -> str:
    """Take a ticket, wait for the chief's answer to it, and confirm."""
    ticket = store.add("dtrain/tickets", 1)
    prefix = store.get(f"dtrain/answer{ticket}").decode()
    store.add(f"{prefix}/told", 1)
    return prefix


def _announce_prefix(store: dist.Store, size: int, timeout: timedelta) -> str:
    """Choose a new prefix, and answer every ticket with it until all other ranks have confirmed."""
    prefix = f"dtrain/start{store.add('dtrain/starts', 1)}"
    answered = 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (confirmed := store.add(f"{prefix}/told", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {confirmed + 1} came within cluster_timeout.")
        while answered < store.add("dtrain/tickets", 0):
            answered += 1
            store.set(f"dtrain/answer{answered}", prefix)
        time.sleep(0.01)
    return prefix


def avoid_loopback(store: dist.Store, rank: int, size: int) -> None:
    """Set GLOO_SOCKET_IFNAME if Gloo would offer its peers a loopback address.

    Gloo offers the address of its host's name, which on many systems is a loopback one. There, choose the interface
    that leads to the address by which the other hosts know the first.
    """
    resolved_master = ""
    with suppress(OSError):
        resolved_master = socket.gethostbyname(os.environ["MASTER_ADDR"])
    store.set(f"master{rank}", resolved_master)
    if "GLOO_SOCKET_IFNAME" in os.environ or _hostname_is_routable():
        return
    addresses = (address.decode() for address in store.multi_get([f"master{other}" for other in range(size)]))
    master = next((address for address in addresses if address and not address.startswith(_LOOPBACK_PREFIX)), None)
    if master is None:
        return
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, _DISCARD_PORT))  # only looks up the route
        local_address = probe.getsockname()[0]
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == local_address for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = interface


def _hostname_is_routable() -> bool:
    """Whether this host's name resolves, and not to a loopback address."""
    try:
        return not socket.gethostbyname(socket.gethostname()).startswith(_LOOPBACK_PREFIX)
    except OSError:
        return False

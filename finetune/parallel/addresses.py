"""The address at which the other hosts of a job reach this one."""

import ipaddress
import os
import socket
from contextlib import suppress

import psutil
import torch.distributed as dist

_LOOPBACK = "127.0.0.1"


def own_address(store: dist.Store, rank: int, size: int) -> str:
    """The one on the route to the first host. All ranks call this, since that host may know itself only as loopback."""
    resolved = _resolved(os.environ["MASTER_ADDR"])
    store.set(f"first host/{rank}", resolved)
    by_others = store.multi_get([f"first host/{other}" for other in range(size)])
    for first_host in filter(_leads_outside, (resolved, *map(bytes.decode, by_others))):
        family = socket.AF_INET6 if ":" in first_host else socket.AF_INET
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect((first_host, int(os.environ["MASTER_PORT"])))  # sends nothing
            return str(route.getsockname()[0])
    return _LOOPBACK


def keep_gloo_off_loopback(address: str) -> None:
    """gloo listens where the host's name leads, which on Debian and Ubuntu is 127.0.1.1."""
    if _leads_outside(address) and not _leads_outside(_resolved(socket.gethostname())):
        for interface, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _resolved(name: str) -> str:
    try:
        return str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return _LOOPBACK


def _leads_outside(address: str) -> bool:
    return not ipaddress.ip_address(address).is_loopback

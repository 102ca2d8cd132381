"""Which network interface gloo uses under torchrun, and what to say when the ranks cannot connect.

Left alone, gloo listens on the address of the machine's own name. Many systems map that name to loopback, where no
other machine can reach it. NCCL passes over loopback by itself.
"""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import psutil

from ostro.errors import RunError

if TYPE_CHECKING:
    import torch.distributed as dist

INTERFACE = "GLOO_SOCKET_IFNAME"


def choose_interface(store: "dist.Store", rank: int, size: int) -> None:
    """Set gloo's interface to the one that leads to MASTER_ADDR, unless the user or the host name gives a usable one.

    On the master's own machine MASTER_ADDR may be loopback too. There the way to the last rank is taken instead.
    """
    if int(os.environ.get("LOCAL_WORLD_SIZE", size)) == size:
        return
    address = source_address(os.environ["MASTER_ADDR"])
    if rank == size - 1:
        store.set("last address", address)
    if os.environ.get(INTERFACE) or _host_name_is_reachable():
        return
    if _is_loopback(address):
        address = source_address(store.get("last address").decode())
    if interface := interface_of(address):
        os.environ[INTERFACE] = interface


def source_address(host: str) -> str:
    """The address that this machine sends to `host` from. Connecting a UDP socket sends nothing."""
    error = None
    for family, kind, _, _, destination in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(destination)
                return probe.getsockname()[0]
        except OSError as failure:  # such as a name with an IPv6 address, on a network without IPv6
            error = failure
    raise OSError(f"there is no route to {host}: {error}")


def interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):  # IPv6 may end in %scope
            return name
    return None


def _host_name_is_reachable() -> bool:
    """gloo takes the name's first address that is this machine's, and loopback if there is none."""
    try:
        addresses = [str(entry[4][0]) for entry in socket.getaddrinfo(socket.gethostname(), None)]
    except socket.gaierror:
        return False
    own = [address for address in addresses if _is_loopback(address) or interface_of(address)]
    return bool(own) and not _is_loopback(own[0])


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


@contextmanager
def explaining_connection() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        chosen = os.environ.get(INTERFACE)
        way = f"the interface {chosen}" if chosen else "the address of its host name"
        raise RunError(
            f"{socket.gethostname()} cannot connect to the other ranks over {way}. On each machine, set {INTERFACE} "
            f"to the interface that reaches the others (here there are {', '.join(psutil.net_if_addrs())}), and let "
            f"TCP through any firewall between them.\nThe cause: {str(error).strip()}"
        ) from None

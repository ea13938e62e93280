"""The store through which ranks find each other."""

import ipaddress
import os
import socket
import time
import uuid
from contextlib import suppress

import psutil
import torch.distributed as dist


def meet(size: int) -> tuple[dist.Store, int]:
    """The store, and this process's rank."""
    if size == 1:  # a lone rank needs no port, so several runs can share a machine
        return dist.HashStore(), 0
    store, rank, _ = next(dist.rendezvous("env://", timeout=dist.constants.default_pg_timeout))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.PrefixStore(_fresh_prefix(store, rank, size), store)
    if interface := _interface_to(os.environ["MASTER_ADDR"]):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return store, rank


def _interface_to(master: str) -> str | None:
    """Gloo listens on the address of this host's name. Where that is the loopback, no other host can reach it."""
    with suppress(OSError):
        if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return None
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))  # which only looks up the route
        own = probe.getsockname()[0]
        return next((name for name, all in psutil.net_if_addrs().items() if own in (a.address for a in all)), None)
    return None


def _fresh_prefix(store: dist.Store, rank: int, size: int) -> str:
    """torchrun's store outlives a restart, with the dead ranks' addresses in it, and its hosts count restarts apart.

    So each rank makes up a name, and trusts only the prefix that the first rank posts under that name.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"name/{rank}", name)
        prefix = store.get(f"prefix/{name}").decode()
        store.set(f"{prefix}/told/{rank}", "yes")
        return prefix
    while untold := [other for other in range(1, size) if not store.check([f"{name}/told/{other}"])]:
        for other in untold:
            if store.check([f"name/{other}"]):
                store.set(f"prefix/{store.get(f'name/{other}').decode()}", name)
        time.sleep(0.05)
    return name

"""A connection from a rank to rank 0, which they arrange through torch.distributed's store.

The figures do not go through that store, as it ends with the process group, before the last of them are known. And
on a connection, a rank's death shows at once.
"""

from __future__ import annotations

import contextlib
import datetime
import importlib
import json
import logging
import os
import secrets
import socket
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from energy_tracking.runtime import process

KEY = "energy_tracking/rank_0"
LOOPBACK = "127.0.0.1"
CONNECT_S = 5.0
MAX_GREETING_BYTES = 1000

log = logging.getLogger(__name__)
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Link:
    """Carries JSON, a line at a time."""

    def __init__(self, connection: socket.socket) -> None:
        _sockets.add(connection)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(CONNECT_S)
        self._socket, self._lines = connection, connection.makefile("rb")

    def send(self, message: object) -> None:
        """A failure shows as the end of `messages`."""
        with contextlib.suppress(OSError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def greeting(self) -> Any:
        """The first message. None if a stranger is at the other end."""
        try:
            message = json.loads(self._lines.readline(MAX_GREETING_BYTES))
            self._socket.settimeout(None)
        except (OSError, ValueError):
            return None
        return message

    def messages(self) -> Iterator[Any]:
        """Until the other end is gone."""
        with contextlib.suppress(OSError, ValueError):
            for line in self._lines:
                yield json.loads(line)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class Rendezvous:
    """Only `is_possible` and `stop` are for the job's threads."""

    def __init__(self, ranks: int, nodes: int | None) -> None:
        self._one_node = is_one_node(ranks, nodes)
        # torchrun's store is there from the start, whether or not the job makes a process group.
        self._has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self._agent_store: Any = None
        self._token = secrets.token_hex(16)
        self._stopped = threading.Event()
        self._in_torch = threading.Lock()
        if self._has_agent:
            importlib.import_module("torch.distributed")

    @property
    def is_possible(self) -> bool:
        distributed = sys.modules.get("torch.distributed")
        return self._has_agent or bool(distributed and distributed.is_available() and distributed.is_initialized())

    def arrivals(self) -> Iterator[Link]:
        """For rank 0: each connection that is made to it."""
        with contextlib.suppress(OSError), self._listener() as listener:
            _sockets.add(listener)
            log.debug("Rank 0 listens at %s", listener.getsockname()[:2])
            host = LOOPBACK if self._one_node else None
            notice = {
                "host": host,
                "name": socket.gethostname(),
                "port": listener.getsockname()[1],
                "token": self._token,
            }
            for _ in self._tries():
                with self._store() as store:
                    if store is not None:
                        store.set(KEY, json.dumps(notice))
                        break
            while not self._stopped.is_set():
                yield Link(listener.accept()[0])

    def rank_of(self, link: Link) -> int | None:
        """None unless the other end has read the store."""
        match link.greeting():
            case {"token": str(token), "rank": int(rank)} if secrets.compare_digest(
                token.encode(), self._token.encode()
            ):
                return rank
        return None

    def connect(self, rank: int) -> tuple[Link, Any] | None:
        """For the other ranks: the link, and rank 0's greeting. Tries for as long as the job runs."""
        for _ in self._tries():
            with self._store() as store:
                if store is None or not store.check([KEY]):
                    continue
                notice = json.loads(store.get(KEY))
                host = notice["host"] or _host_of(store) or notice["name"]
            with contextlib.suppress(OSError):  # the notice may be from before a restart
                link = Link(socket.create_connection((host, notice["port"]), CONNECT_S))
                link.send({"token": notice["token"], "rank": rank})
                if (greeting := link.greeting()) is not None:
                    return link, greeting
                link.close()
        return None

    def stop(self) -> None:
        self._stopped.set()
        if self._in_torch.acquire(timeout=1):  # a thread that is inside torch as Python ends would abort the process
            self._in_torch.release()

    def _tries(self) -> Iterator[None]:
        gap_s = 0.0
        while not self._stopped.wait(gap_s):
            yield
            gap_s = min(1.0, gap_s + 0.02)

    def _listener(self) -> socket.socket:
        if self._one_node:
            return socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)

    @contextlib.contextmanager
    def _store(self) -> Iterator[Any]:
        """None until there is one."""
        with self._in_torch:
            if self._stopped.is_set() or not self.is_possible:
                yield None
                return
            distributed = sys.modules["torch.distributed"]
            if self._has_agent and self._agent_store is None:
                host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
                self._agent_store = distributed.TCPStore(host, port, timeout=datetime.timedelta(seconds=30))
            yield self._agent_store if self._has_agent else distributed.distributed_c10d._get_default_store()


def is_one_node(ranks: int, nodes: int | None) -> bool:
    """As torchrun, a Trainer or Slurm says. Fabric and `torch.multiprocessing` do not, but meet on loopback."""
    if local_ranks := os.environ.get("LOCAL_WORLD_SIZE"):
        return local_ranks == str(ranks)
    if known := nodes or os.environ.get("SLURM_JOB_NUM_NODES"):
        return str(known) == "1"
    return os.environ.get("MASTER_ADDR") in (LOOPBACK, "localhost", "::1")


def _host_of(store: Any) -> str | None:
    """Rank 0's, as this rank reaches it. None for a store in a file."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)


def _close_in_child() -> None:
    """A DataLoader worker's copy would keep a dead rank's connection open."""
    for connection in list(_sockets):
        if (descriptor := connection.detach()) >= 0:
            os.close(descriptor)


process.around_fork(after_in_child=_close_in_child)

"""A connection from a rank to rank 0, which they arrange through torch.distributed's store.

The figures do not go through that store, as it ends with the process group, before the last of them are known. And
on a connection, a rank's death shows at once.
"""

from __future__ import annotations

import contextlib
import datetime
import importlib
import ipaddress
import json
import logging
import os
import secrets
import selectors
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
GAP_GROWTH_S, MAX_GAP_S = 0.02, 1.0  # between looks at the store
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
    """Connects the ranks to rank 0. Only `is_possible` and `stop` are for the job's threads.

    Rank 0 listens on loopback, and leaves a notice of that in the store. A rank that cannot reach it there asks, also
    through the store, for the address by which it knows rank 0's host. Rank 0 then listens on that one too.
    """

    def __init__(self, ranks: int) -> None:
        self._awaited = set(range(1, ranks))  # the ranks that have not greeted rank 0 yet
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
        """Listen as rank 0, and yield each connection that is made."""
        ports: dict[str, int] = {}  # by address
        with contextlib.suppress(OSError), selectors.DefaultSelector() as listeners:
            gap_s = 0.0
            while not self._stopped.is_set():
                self._listen_where_wanted(listeners, ports)
                gap_s = min(MAX_GAP_S, gap_s + GAP_GROWTH_S)
                if not ports:
                    self._stopped.wait(gap_s)
                    continue
                for ready, _ in listeners.select(gap_s if self._awaited else None):
                    yield Link(ready.data.accept()[0])

    def rank_of(self, link: Link) -> int | None:
        """Give the rank at the other end, or None if that has not read the store."""
        match link.greeting():
            case {"token": str(token), "rank": int(rank)} if secrets.compare_digest(
                token.encode(), self._token.encode()
            ):
                self._awaited.discard(rank)
                return rank
        return None

    def connect(self, rank: int) -> tuple[Link, Any] | None:
        """Give another rank its link, and rank 0's greeting. It tries for as long as the job runs."""
        for _ in self._tries():
            with self._store() as store:
                if store is None or not store.check([KEY]):
                    continue
                notice = json.loads(store.get(KEY))
                host = _host_of(store) or notice["name"]
            if notice["name"] == socket.gethostname() and (connected := _greet(LOOPBACK, notice, rank)):
                return connected
            addresses = _addresses_of(host)
            for address in addresses:
                if connected := _greet(address, notice, rank):
                    return connected
            with self._store() as store:
                if store is not None:  # under the notice's token, as the notice may be from before a restart
                    store.set(f"{KEY}/{notice['token']}", json.dumps(addresses))
        return None

    def stop(self) -> None:
        self._stopped.set()
        if self._in_torch.acquire(timeout=1):  # a thread that is inside torch as Python ends would abort the process
            self._in_torch.release()

    def _tries(self) -> Iterator[None]:
        gap_s = 0.0
        while not self._stopped.wait(gap_s):
            yield
            gap_s = min(MAX_GAP_S, gap_s + GAP_GROWTH_S)

    def _listen_where_wanted(self, listeners: selectors.BaseSelector, ports: dict[str, int]) -> None:
        """Add a listener for each address that is newly asked for, and bring the notice up to date."""
        with self._store() as store:
            if store is None or not self._awaited:
                return
            request = f"{KEY}/{self._token}"
            wanted = [LOOPBACK, *(json.loads(store.get(request)) if store.check([request]) else [])]
            for address in wanted:
                if address not in ports and (listener := _listen_on(address)):
                    listeners.register(listener, selectors.EVENT_READ, data=listener)
                    ports[address] = listener.getsockname()[1]
                    store.set(KEY, json.dumps({"name": socket.gethostname(), "ports": ports, "token": self._token}))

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


def _listen_on(address: str) -> socket.socket | None:
    """Open a port on that one address, or return None if it is not this host's."""
    parsed = ipaddress.ip_address(address)
    if parsed.is_unspecified:  # which would stand for every interface
        return None
    family = socket.AF_INET6 if parsed.version == 6 else socket.AF_INET
    try:
        listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        log.debug("Rank 0 cannot listen on %s (%s)", address, error)
        return None
    _sockets.add(listener)
    log.debug("Rank 0 listens at %s", listener.getsockname()[:2])
    return listener


def _greet(address: str, notice: dict[str, Any], rank: int) -> tuple[Link, Any] | None:
    """Connect to rank 0 at that address, or return None if it does not answer there."""
    if address in notice["ports"]:
        with contextlib.suppress(OSError):
            link = Link(socket.create_connection((address, notice["ports"][address]), CONNECT_S))
            link.send({"token": notice["token"], "rank": rank})
            if (greeting := link.greeting()) is not None:
                return link, greeting
            link.close()
    return None


def _addresses_of(host: str) -> list[str]:
    """Resolve the name on this rank, since rank 0's own resolver may give a loopback address for it."""
    try:
        return [str(address[0]) for *_, address in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except OSError:
        return []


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

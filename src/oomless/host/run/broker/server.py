"""Answer the preloaded library's questions. sandbox/native/seal_broker.c is the other side."""

import ipaddress
import os
import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from oomless.common import procfs
from oomless.host.run.broker.hosts import Address, canonical
from oomless.host.run.broker.policy import Policy
from oomless.host.run.broker.trust import Trust
from oomless.host.run.sandbox import BROKER
from oomless.protocol import stubs
from oomless.protocol.channel import Channel
from oomless.protocol.events.network import HeldBack, Treatment

_NAME, _TCP, _UDP, _UNIX = b"n", b"t", b"u", b"x"
_REFUSED, _NOT_OUTSIDE, _ALLOWED = b"r", b"n", b"a"
_NAMED_HOSTS = ipaddress.IPv4Network("127.128.0.0/16")
_ACCEPT_SECONDS = 10
_SETTLE_SECONDS = 0.5
# A datagram socket is connected to these to learn the machine's own address, or for DNS, which is answered otherwise.
_UNREPORTED_UDP_PORTS = (0, 1, 53, 80, 443)


class Broker:
    """Serves one sandbox from threads of this process, and writes what it holds back among the rehearsal's events."""

    def __init__(
        self, scratch: Path, cache: Path, events: Path, allowed: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        (scratch / stubs.HUB_ENDPOINTS).write_text(environment.get("HF_ENDPOINT", "") + "\n")
        self._policy = Policy(allowed, scratch / stubs.HUB_ENDPOINTS)
        self._trust = Trust(cache, environment)
        self.variables = self._trust.variables(scratch, meets_real_servers=bool(allowed))
        self._channel = Channel(str(events))
        self._names: list[str] = []
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        folder = os.open(scratch, os.O_PATH)  # an address is too short for some temporary folders
        try:
            self._door.bind(f"/proc/self/fd/{folder}/{BROKER}")
        finally:
            os.close(folder)
        self._door.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, name="oomless-broker", daemon=True).start()
        if not environment.get("HF_HUB_OFFLINE"):  # while the script imports
            threading.Thread(target=self._trust.warm_up, name="oomless-trust").start()

    def settle(self) -> None:
        """Wait for the events about the last connections of a rehearsal that has ended."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        self._door.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._door, suppress(OSError):
            while True:
                thread = threading.Thread(target=self._answer, args=self._door.accept()[:1], daemon=True)
                thread.start()
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _answer(self, line: socket.socket) -> None:
        # A ValueError is a request or a name that is malformed. The client sees the connection end.
        with ExitStack() as stack, suppress(OSError, ValueError):
            question, descriptors, _, _ = socket.recv_fds(stack.enter_context(line), 1024, 1)
            listeners = [stack.enter_context(socket.socket(fileno=descriptor)) for descriptor in descriptors]
            kind, subject = question[:1], question[1:]
            if kind == _NAME:
                line.send(self._number_for(subject.decode()).encode())
            elif kind == _UNIX:
                line.send(self._rule_on_unix(os.fsdecode(subject).replace("\0", "@")))
            elif kind == _UDP:
                line.send(self._rule_on_udp(self._address_in(subject)))
            elif kind == _TCP:
                self._serve(line, listeners[0], self._address_in(subject))

    def _number_for(self, name: str) -> str:
        with self._lock:
            if name not in self._names:
                self._names.append(name)
            number = self._names.index(name) + 1
        return str(_NAMED_HOSTS[number]) if number < _NAMED_HOSTS.num_addresses else ""

    def _address_in(self, sockaddr: bytes) -> Address:
        is_v4 = int.from_bytes(sockaddr[:2], sys.byteorder) == socket.AF_INET
        number = ipaddress.ip_address(sockaddr[4:8] if is_v4 else sockaddr[8:24])
        number = getattr(number, "ipv4_mapped", None) or number
        index = int(number) - int(_NAMED_HOSTS[1])
        host = self._names[index] if 0 <= index < len(self._names) else str(number)
        return Address(host, int.from_bytes(sockaddr[2:4], "big"))

    def _rule_on_unix(self, path: str) -> bytes:
        if self._policy.is_socket_open(path):
            return _ALLOWED
        self._channel.emit(HeldBack(host=path, opened_by=path, treatment="refused"))
        return _REFUSED

    def _rule_on_udp(self, address: Address) -> bytes:
        if _is_nobody(address, "udp"):
            return _NOT_OUTSIDE
        if address.port not in _UNREPORTED_UDP_PORTS:
            self._report(address, "dropped", "")
        return _REFUSED

    def _serve(self, line: socket.socket, listener: socket.socket, address: Address) -> None:
        """The library connects the script's socket to `listener` once it has the reply."""
        if _is_nobody(address, "tcp"):
            self._report(address, "unserved", "")
            line.send(_NOT_OUTSIDE)
            return
        if _is_link_local(address) and not self._policy.is_open(address):
            self._report(address, "refused", "")  # a cloud's metadata service, which must not seem to be there
            line.send(_REFUSED)
            return
        from oomless.host.run.broker import connection, upstream  # HTTP and TLS are slow to import

        route = upstream.Route(address)
        try:
            connected = connection.connect_early(self._policy, route)
        except OSError:
            line.send(_REFUSED)
            return
        with connected or ExitStack():
            line.send(_ALLOWED)
            listener.settimeout(_ACCEPT_SECONDS)
            with listener.accept()[0] as client:
                listener.close()
                line.close()
                connection.serve(connection.Context(self._policy, self._trust, self._report), client, route, connected)

    def _report(self, address: Address, treatment: Treatment, cause: str) -> None:
        self._channel.emit(HeldBack(host=address.host, opened_by=address.spelt, treatment=treatment, cause=cause))


def _is_nobody(address: Address, protocol: str) -> bool:
    """Return whether this is a loopback port that no server has, such as that of a rank which is not up yet."""
    host = canonical(address.host)
    return (host == "localhost" or host.startswith("127.")) and address.port not in procfs.served_ports(protocol)


def _is_link_local(address: Address) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address.host).is_link_local
    return canonical(address.host) == "metadata.google.internal"

"""Finds the pipe or socket to tie a ticket to, as an inode number. 0 means that none is safe.

The store ends a tied ticket when it sees no process with that inode open. So a wrong number, or one that only
a process out of sight has open, would free an object early.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import struct
from collections.abc import Callable
from pathlib import Path

# From sock_diag(7). After a netlink header come a unix_diag_req, or a unix_diag_msg and two attributes.
_REQUEST = struct.Struct("=IHH8x B3xIIIq")
_REPLY = struct.Struct("=4xH10x 16x 2xHI 2xHB")
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ALL_STATES, _SHOW_NAME_AND_PEER, _NO_COOKIE = 0xFFFFFFFF, 1 | 4, -1
_UNIX_DIAG_PEER, _UNIX_DIAG_SHUTDOWN = 2, 6
# From proc_net(5)
_TCP_LISTENING, _UNIX_LISTENING = "0A", "00010000"

# For each server's address: its socket's inode, and a path in /proc at which that was open.
_servers: dict[str, tuple[int, str]] = {}


def receiving_end(descriptor: int) -> int:
    """What a process must have open to read what is written to this pipe or socket pair."""
    kind, inode = _opened_at(f"/proc/self/fd/{descriptor}")
    if kind != "socket":
        return inode
    with contextlib.suppress(OSError):
        peer = _peer_of(inode)
        if peer == inode or (peer and _peer_of(peer)):
            return peer
    return 0


def unix_server(path: str) -> int:
    """The socket that listens at this path."""

    def find() -> list[str]:
        return [row[6] for row in _table("unix", 8) if row[3] == _UNIX_LISTENING and row[7:] == [path]]

    return _server(path, find)


def tcp_server(host: str, port: int) -> int:
    """The socket that listens at this IPv4 address, if that is on this machine."""

    def find() -> list[str]:
        socket.create_server((host, 0)).close()  # fails for another machine's address
        local_port = f":{port:04X}"
        return [
            row[9] for row in _table("tcp", 11) if row[3] == _TCP_LISTENING and row[1].endswith(local_port)
        ]

    return _server(f"{host}:{port}", find)


def _server(address: str, find: Callable[[], list[str]]) -> int:
    if address in _servers:
        inode, path = _servers[address]
        # If that socket has gone, a new server may have taken the address.
        if not inode or _opened_at(path) == ("socket", inode):
            return inode
    _servers[address] = 0, ""
    with contextlib.suppress(OSError):
        if len(inodes := find()) == 1:
            _servers[address] = _in_sight(int(inodes[0]))
    return _servers[address][0]


def _in_sight(inode: int) -> tuple[int, str]:
    """The inode and a path at which some process has it open, or 0 if /proc shows no such process."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                if _opened_at(path := f"/proc/{pid}/fd/{descriptor}") == ("socket", inode):
                    return inode, path
    return 0, ""


def _opened_at(path: str) -> tuple[str, int]:
    with contextlib.suppress(OSError):
        if found := re.fullmatch(r"(pipe|socket):\[(\d+)\]", os.readlink(path)):
            return found[1], int(found[2])
    return "", 0


def _peer_of(inode: int) -> int:
    """The other end of a Unix socket, which only netlink tells, or this end if the other is closed.

    0 for a socket with an address, which may lead to another container.
    """
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    request = _REQUEST.pack(*header, socket.AF_UNIX, _ALL_STATES, inode, _SHOW_NAME_AND_PEER, _NO_COOKIE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(request)
        kind, first, peer, second, is_shut = _REPLY.unpack_from(kernel.recv(1024).ljust(_REPLY.size, b"\0"))
    # An address would be the first attribute.
    if (kind, first, second) != (_SOCK_DIAG_BY_FAMILY, _UNIX_DIAG_PEER, _UNIX_DIAG_SHUTDOWN):
        return 0
    return int(peer) or (inode if is_shut else 0)


def _table(name: str, columns: int) -> list[list[str]]:
    lines = os.fsdecode(Path("/proc/self/net", name).read_bytes()).split("\n")[1:]
    return [row for line in lines if len(row := line.split(maxsplit=columns - 1)) >= columns - 1]

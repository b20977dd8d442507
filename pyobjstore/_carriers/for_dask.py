"""Dask pickles a value up to three times and uses the last, so the attempts of one call share one ticket.

What keeps the object depends on what the pickle is for:

    a graph or a message      A ticket that the load uses up. A lost one ends with the scheduler.
    a task sent to a worker   The scheduler, which has the task's Refs for as long as it may run it again.
    client.run, tokenizing    The caller, which has the Refs until the call returns.
    a spilled result          The worker, which keeps the Refs while the file exists.
    a plugin or an exception  A ticket that loads leave alone, until the scheduler ends.
    a published dataset       The same, but unpublishing ends it too.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import sys
import weakref
from collections.abc import Callable, Coroutine
from types import FrameType
from typing import Any

from pyobjstore._carriers import Reduction, call_stack, descriptors, tickets
from pyobjstore._discovery.token import decode
from pyobjstore._store.ref import Ref

_Keep = Callable[[Ref[Any]], Reduction | None]

_POLL_SECONDS = 2.0
# The modules between the code that wants a pickle and the pickler.
_PLUMBING = ("distributed.protocol.", "contextlib.", "msgpack.")

_tidied: weakref.WeakSet[Any] = weakref.WeakSet()  # schedulers
_watchers: set[asyncio.Task[None]] = set()  # an event loop keeps only weak references to its tasks


def reduce(ref: Ref[Any], call: FrameType) -> Reduction | None:
    if call_stack.name_of(call) == "dask.tokenize._normalize_pickle":
        return _without_ticket(ref)
    if call_stack.name_of(call) != "distributed.protocol.pickle.dumps":
        return None
    scratch = call_stack.scratch(call)
    if ref not in scratch:
        if "keep" not in scratch:
            scratch["keep"] = _way_to_keep(call)
        scratch[ref] = scratch["keep"](ref)
    reduction: Reduction | None = scratch[ref]
    return reduction


def _way_to_keep(call: FrameType) -> _Keep:
    pickled = message = None
    for caller in call_stack.callers(call):
        match name := call_stack.name_of(caller):
            case "distributed.protocol.core.create_pickled_sub_frames":
                pickled = getattr(call_stack.variable(caller, "obj"), "data", None)
            case "distributed.protocol.core.dumps":
                message = call_stack.variable(caller, "msg")
            case "distributed.comm.utils._to_frames":
                if isinstance(message, dict) and message.get("op") == "publish_put":
                    return _while_published(message)
                return _without_ticket if _is_task(pickled) else _until_loaded
            case "distributed.client._graph_to_futures":
                return _until_loaded
            case "distributed.client._run" | "distributed.client._run_on_scheduler":
                return _without_ticket
            case "distributed.spill.__setitem__":
                return _while_spilled(call_stack.variable(caller, "self"), call_stack.variable(caller, "key"))
            case (
                "distributed.client._register_worker_plugin"
                | "distributed.client._register_nanny_plugin"
                | "distributed.core.error_message"
            ):
                return _until_scheduler_ends
            case _ if not name.startswith(_PLUMBING):
                break
    return _plain


def _is_task(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("dask._task_spec"), "GraphNode", ()))


def _plain(ref: Ref[Any]) -> Reduction:
    return Ref, (ref._token_with_ticket(),)


def _without_ticket(ref: Ref[Any]) -> Reduction:
    return Ref, (ref.token,)


def _until_loaded(ref: Ref[Any]) -> Reduction | None:
    # Another machine uses the ticket up only when it is done with the Ref, perhaps after the scheduler's end.
    ticket = tickets.take(ref, 0 if decode(ref.token).source else _scheduler())
    return None if ticket is None else (_load_message, (ticket,))


def _load_message(ticket: str) -> Ref[Any]:
    """A scheduler never fetches an object from another machine, so there the Ref's end ends the ticket."""
    ref: Ref[Any] = Ref(ticket)
    if ref.is_remote:
        ref = Ref(tickets.without(ticket))
        tickets.end_with(ref, ticket)
    for scheduler in _instances("scheduler", "Scheduler"):
        if scheduler not in _tidied:
            _tidied.add(scheduler)
            scheduler.loop.add_callback(_clear_message_logs, scheduler)
    return ref


async def _clear_message_logs(scheduler: Any) -> None:
    """To help with debugging, a scheduler keeps its last thousand messages to each worker, Refs and all."""
    while scheduler.status.name != "closed":
        for stream in scheduler.stream_comms.values():
            getattr(stream, "recent_message_log", []).clear()
        await asyncio.sleep(_POLL_SECONDS)


def _until_scheduler_ends(ref: Ref[Any]) -> Reduction | None:
    ticket = tickets.take(ref, _scheduler())
    return None if ticket is None else (Ref, (tickets.without(ticket),))


def _while_spilled(files: Any, key: object) -> _Keep:
    refs: list[Ref[Any]] = []

    async def keep_refs() -> None:
        while key in files:
            await asyncio.sleep(_POLL_SECONDS)
        refs.clear()

    def keep(ref: Ref[Any]) -> Reduction:
        refs.append(ref)
        return _without_ticket(ref)

    return keep if files is not None and key is not None and _start(keep_refs) else _plain


def _while_published(message: dict[str, Any]) -> _Keep:
    taken: list[str] = []
    clients = [client for client in _instances("client", "Client") if client.id == message.get("client")]
    names = set(message["names"])
    request = weakref.ref(message["data"][0])  # it lasts until the scheduler has answered

    async def end_tickets() -> None:
        with contextlib.suppress(OSError, RuntimeError):  # a dataset outlives the client that published it
            while clients[0].status == "running":
                if request() is None and names.isdisjoint(await clients[0].scheduler.publish_list()):
                    tickets.end(*taken)
                    return
                await asyncio.sleep(_POLL_SECONDS)

    def keep(ref: Ref[Any]) -> Reduction | None:
        if (ticket := tickets.take(ref, _scheduler())) is None:
            return None
        taken.append(ticket)
        return Ref, (tickets.without(ticket),)

    if clients:
        _start(end_tickets)
    return keep


def _start(watcher: Callable[[], Coroutine[Any, Any, None]]) -> bool:
    """Runs it on the event loop that is pickling, and so after the pickling. False if there is none."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return False
    _watchers.add(task := loop.create_task(watcher()))
    task.add_done_callback(_watchers.discard)
    return True


def _scheduler() -> int:
    """The scheduler's socket, if this process knows just one scheduler and that is on this machine."""
    addresses = {
        getattr(getattr(member, "scheduler", None), "address", "")
        for member in _instances("client", "Client") + _instances("worker", "Worker")
        if getattr(member.status, "name", member.status) != "closed"
    }
    found = len(addresses) == 1 and re.fullmatch(r"(?:tcp|tls)://(.+):(\d+)", addresses.pop())
    return descriptors.tcp_server(found[1], int(found[2])) if found else 0


def _instances(module: str, name: str) -> list[Any]:
    members = getattr(getattr(sys.modules.get(f"distributed.{module}"), name, None), "_instances", None)
    return [] if members is None else list(members)

"""Dask pickles a value up to three times and uses the last, so the attempts of one call share one ticket.

What keeps the object depends on what the pickle is for:

    a graph or a message      A ticket that the load uses up. A lost one ends with the scheduler.
    a task sent to a worker   The scheduler, which has the task's Refs for as long as it may run it again.
    client.run, tokenizing    The caller, which has the Refs until the call returns.
    a spilled result          The worker, which keeps the Refs while the file exists.
    a plugin or an exception  A ticket that loads leave alone, until the scheduler ends.
    a published dataset       The same, but unpublishing or replacing it ends it too.

A Ref that is loaded on its object's machine holds the object. On another it holds nothing until it is
fetched, so there it gets a ticket of its own before whatever kept the object for it can end.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import re
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from pyobjstore._carriers import Reduction, call_stack, descriptors, tickets
from pyobjstore._discovery.token import decode
from pyobjstore._store.ref import Ref

_Keep = Callable[[Ref[Any]], Reduction | None]

_POLL_SECONDS = 2.0
# The modules between the code that wants a pickle and the pickler.
_PLUMBING = ("distributed.protocol.", "contextlib.", "msgpack.")

_tidied: weakref.WeakSet[Any] = weakref.WeakSet()  # the schedulers and workers that have loaded a Ref
# In a worker, the Refs from other machines in each unfinished task, by the task's key and their ids.
_arguments: dict[object, weakref.WeakValueDictionary[int, Ref[Any]]] = {}
# In a worker, the Refs in spilled results, by the id of the spill buffer, the result's key and their ids.
_spilled: dict[int, dict[object, dict[int, Ref[Any]]]] = {}
# In a client, each request that published Refs, and the (scheduler, name) pairs that still have its data.
_published: dict[int, tuple[weakref.ref[Any], set[tuple[str, object]]]] = {}


def reduce(ref: Ref[Any], call: FrameType) -> Reduction | None:
    if call_stack.name_of(call) == "dask.tokenize._normalize_pickle":
        return Ref, (ref.token,)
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
                return _for_task(pickled) if _is_task(pickled) else _until_loaded
            case "distributed.client._graph_to_futures":
                return _until_loaded
            case "distributed.client._run" | "distributed.client._run_on_scheduler":
                return _for_call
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


def _for_call(ref: Ref[Any]) -> Reduction:
    return _load_and_keep, (ref.token,)


def _load_and_keep(token: str) -> Ref[Any]:
    ref: Ref[Any] = Ref(token)
    tickets.keep([ref])
    return ref


def _for_task(task: Any) -> _Keep:
    return lambda ref: (_load_argument, (ref.token, task.key))


def _load_argument(token: str, key: object) -> Ref[Any]:
    """Most tasks fetch their Refs, and so need no ticket. `_WorkerPlugin` takes those of the others."""
    ref: Ref[Any] = Ref(token)
    if ref.is_remote:
        _arguments.setdefault(key, weakref.WeakValueDictionary())[id(ref)] = ref
    _start_tidying()
    return ref


def _until_loaded(ref: Ref[Any]) -> Reduction | None:
    # A served Ref's ticket is not tied to the scheduler: another machine may keep the Ref for longer.
    ticket = tickets.take(ref, 0 if decode(ref.token).source else _scheduler())
    return None if ticket is None else (_load_message, (ticket,))


def _load_message(ticket: str) -> Ref[Any]:
    """On another machine the ticket lasts as long as the Ref, which may be passed on without a fetch."""
    ref: Ref[Any] = Ref(ticket)
    if ref.is_remote:
        ref = Ref(tickets.without(ticket))
        tickets.end_with(ref, ticket)
    _start_tidying()
    return ref


def _start_tidying() -> None:
    for scheduler in _instances("scheduler", "Scheduler"):
        if scheduler not in _tidied:
            _tidied.add(scheduler)
            scheduler.loop.add_callback(_clear_message_logs, scheduler)
    for worker in _instances("worker", "Worker"):
        if worker not in _tidied:
            _tidied.add(worker)
            worker.loop.add_callback(worker.plugins.setdefault, "pyobjstore", _WorkerPlugin())


class _WorkerPlugin:
    _will_collect = False

    def transition(self, key: object, start: str, finish: str, **_: object) -> None:
        """A worker calls this before it tells the scheduler, which therefore still has the task's Refs."""
        if finish in ("memory", "error"):
            tickets.keep(list(_arguments.pop(key, {}).values()))
        elif finish == "forgotten":
            _arguments.pop(key, None)
        if start == "error" and not self._will_collect:
            self._will_collect = True
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._collect)

    def _collect(self) -> None:
        """Dask leaves a failed task's arguments in a cycle, which an idle worker may never collect."""
        self._will_collect = False
        gc.collect()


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
    """The result gets the very same Refs back, since one from another machine ends a ticket as it goes."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:  # a task's thread is spilling
        return _plain
    if files is None or key is None:
        return _plain
    if id(files) not in _spilled:
        loop.call_later(_POLL_SECONDS, _drop_unspilled, files)
    refs = _spilled.setdefault(id(files), {}).setdefault(key, {})

    def keep(ref: Ref[Any]) -> Reduction:
        refs[id(ref)] = ref
        return _load_spilled, (id(files), key, id(ref))

    return keep


def _load_spilled(files_id: int, key: object, ref_id: int) -> Ref[Any]:
    return _spilled[files_id][key][ref_id]


def _drop_unspilled(files: Any) -> None:
    by_key = _spilled[id(files)]
    for key in list(by_key):
        if key not in files:
            del by_key[key]
    if by_key:
        asyncio.get_running_loop().call_later(_POLL_SECONDS, _drop_unspilled, files)
    else:
        del _spilled[id(files)]


def _while_published(message: dict[str, Any]) -> _Keep:
    taken: list[str] = []

    def keep(ref: Ref[Any]) -> Reduction | None:
        if (ticket := tickets.take(ref, _scheduler())) is None:
            return None
        taken.append(ticket)
        return _load_and_keep, (tickets.without(ticket),)

    for client in _instances("client", "Client"):
        if client.id == message.get("client"):
            _end_when_unpublished(client, message, taken)
    return keep


def _end_when_unpublished(client: Any, message: dict[str, Any], taken: list[str]) -> None:
    address = client.scheduler.address
    places = frozenset((address, name) for name in message["names"])
    request = weakref.ref(message["data"][0])  # it lasts until the scheduler has answered
    replaced = [left for other, left in _published.copy().values() if message["override"] and other() is None]
    left = set(places)
    _published[id(left)] = request, left

    async def watch() -> None:
        while request() is not None:
            await asyncio.sleep(_POLL_SECONDS)
        while replaced:
            replaced.pop().difference_update(places)
        with contextlib.suppress(OSError, RuntimeError):  # a dataset outlives the client that published it
            while left and client.status == "running":
                left.intersection_update([(address, name) for name in await client.scheduler.publish_list()])
                await asyncio.sleep(_POLL_SECONDS)  # the last lets a get_dataset that is under way finish
        if not left:
            tickets.end(*taken)
        del _published[id(left)]

    client.loop.add_callback(watch)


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

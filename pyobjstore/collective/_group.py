"""Group: runs collectives in C, and between waits looks for ranks that will never come."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

import pyobjstore
from pyobjstore._system import checks
from pyobjstore.collective._calls import (
    BYTES,
    SEGMENTS,
    Layout,
    Operands,
    Plan,
    bare_plan,
    check_op,
    make_plan,
    tensor_memory,
)
from pyobjstore.collective._membership import Attendance, Membership, delete_notice, join
from pyobjstore.collective._native import ffi, lib
from pyobjstore.errors import Error, InvalidArgumentError, WaitTimeoutError, WorkerDiedError

if TYPE_CHECKING:
    from typing_extensions import Self

MAX_SIZE = 1024
_KNOWN_PLANS = 1024
_TERM_BYTES = 200
_JOIN, _BARRIER, _REFUSED = map(bare_plan, ("Group()", "barrier()", "a collective with an invalid argument"))

# Checking the arguments takes longer than a small collective. So calls on one array are checked once:
# (the array's type, op or root, dtype, shape) -> the plan, and its one pass in C
_Known = dict[tuple[type, object, object, object], tuple[Plan, Any]]

_run_one, _from_buffer = lib.group_run, ffi.from_buffer
_groups: weakref.WeakSet[Group] = weakref.WeakSet()


class Group:
    """`size` processes of one job on one machine, which make the same calls in the same order.

    Making a Group waits until every rank has. `timeout` bounds, in seconds, that wait and each
    later wait for a rank that is alive but late; None waits for ever. A rank that dies or leaves
    raises WorkerDiedError in the others. `store` defaults to the job's.
    """

    def __init__(
        self,
        name: str,
        rank: int,
        size: int,
        timeout: float | None = 300,
        *,
        store: pyobjstore.Store | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise InvalidArgumentError(f"a group's name must be a string, not {name!r}")
        self.name = name
        self.size = checks.whole_number(size, "size", 1, MAX_SIZE)
        self.rank = checks.whole_number(rank, "rank", 0, self.size - 1)
        self.timeout = checks.timeout(timeout)
        self._busy = threading.Lock()
        self._ending: tuple[type[Error], str] | None = None  # what every further call raises
        self._known_allreduces: _Known = {}
        self._known_broadcasts: _Known = {}
        store = pyobjstore.job_store() if store is None else store
        self._membership, notice = join(store, name, self.rank, self.size)
        self._leave = weakref.finalize(self, _leave, self._membership)
        _groups.add(self)
        try:
            self._synchronize(_JOIN)
        finally:
            delete_notice(store, notice)

    def allreduce(self, data: Any, op: Literal["sum", "mean", "min", "max"] = "sum") -> None:
        """Replace an array, a CPU tensor or each of a list of them by its reduction over all ranks."""
        if not self._run_known(self._known_allreduces, data, op, True):
            with self._refusing_together():
                check_op(op)
                operands = Operands(data, written=True)
                plan = make_plan(op, 0, tuple(operands.layouts))
            _remember(self._known_allreduces, operands, op, plan)
            self._run_on(plan, operands)

    def broadcast(self, data: Any, root: int = 0) -> None:
        """Overwrite an array, a CPU tensor or each of a list of them with rank `root`'s."""
        if type(root) is not int or not self._run_known(
            self._known_broadcasts, data, root, root != self.rank
        ):
            with self._refusing_together():
                root = checks.whole_number(root, "root", 0, self.size - 1)
                operands = Operands(data, written=root != self.rank)
                plan = make_plan(None, root, tuple(operands.layouts))
            _remember(self._known_broadcasts, operands, root, plan)
            self._run_on(plan, operands)

    def barrier(self) -> None:
        """Wait until every rank has called barrier."""
        self._synchronize(_BARRIER)

    def close(self) -> None:
        """Leave the group, without waiting. Ranks that still wait for this one get WorkerDiedError."""
        self._end(InvalidArgumentError, f"group {self.name!r} is closed: make a new Group", lib.GROUP_LEFT)
        self._release_arena()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        closed = ", closed" if self._ending else ""
        return f"<pyobjstore.Group {self.name!r}, rank {self.rank} of {self.size}{closed}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Group cannot be pickled or copied: each rank makes its own")

    @contextlib.contextmanager
    def _refusing_together(self) -> Iterator[None]:
        """If this rank's arguments are bad, the others must hear of it, or they would wait in vain."""
        try:
            yield
        except Exception:
            with contextlib.suppress(Error):
                self._synchronize(_REFUSED)
            raise

    def _synchronize(self, plan: Plan) -> None:
        self._run(plan, _run_one, ((plan.passes[0][0], ffi.NULL),))

    def _run_known(self, known: _Known, data: Any, option: object, written: bool) -> bool:
        """False, having done nothing, if the call needs its checks."""
        kind = type(data)
        try:
            plan, c_plan = known[kind, option, data.dtype, data.shape]
            # Each raises if the data is not contiguous or not writable, which the full checks then handle.
            memory = _from_buffer(BYTES, data, written) if kind is np.ndarray else tensor_memory(data)
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError):
            return False
        self._run(plan, _run_one, ((c_plan, memory),))
        return True

    def _run_on(self, plan: Plan, operands: Operands) -> None:
        addresses = operands.addresses
        passes = [
            (
                c_plan,
                ffi.new(SEGMENTS, [(addresses[i], end) for i, end in zip(indexes, ends, strict=True)]),
                len(ends),
            )
            for c_plan, indexes, ends in plan.passes
        ]
        self._run(plan, lib.group_run_list, passes)
        operands.write_back()

    def _run(self, plan: Plan, start: Callable[..., int], passes: Iterable[tuple[Any, ...]]) -> None:
        if not self._busy.acquire(False):
            raise InvalidArgumentError(
                f"another thread is in a call of group {self.name!r}: give each its own Group"
            )
        mismatch = None
        try:
            if self._ending is not None:
                raise self._ending[0](self._ending[1])
            for arguments in passes:
                status = start(self._membership.state, *arguments)
                if status and self._wait_for_ranks(status, plan) == lib.GROUP_MISMATCH:
                    mismatch = self._explain_mismatch(plan)
                    break
        except BaseException as error:  # Ctrl-C, say: this rank is now out of step
            message = (
                f"group {self.name!r} was closed by {type(error).__name__} during a call: make a new Group"
            )
            self._end(InvalidArgumentError, message, lib.GROUP_LEFT)
            raise
        finally:
            self._busy.release()
            if self._ending is not None:
                self._release_arena()
        if mismatch:
            raise InvalidArgumentError(mismatch)

    def _wait_for_ranks(self, status: int, plan: Plan) -> int:
        """Resume a pending collective until it ends, or cannot."""
        state = self._membership.state
        step, since = None, 0.0
        while status == lib.GROUP_PENDING:
            if state.step != step:
                step, since = state.step, time.monotonic()
            attendance = self._membership.attendance()
            # Resume only now: a rank that is gone may have done its part first, and then all is well.
            status = lib.group_resume(state)
            expired = (
                self.timeout is not None and time.monotonic() - since >= self.timeout and state.step == step
            )
            if status == lib.GROUP_PENDING and (attendance.anyone_gone or expired):
                raise self._fail(plan, attendance)
        return status

    def _fail(self, plan: Plan, attendance: Attendance) -> Error:
        kind: type[Error] = WorkerDiedError
        late = self._membership.late_ranks()
        if attendance.dead:
            pids = ", ".join(str(self._membership.pid_of(rank)) for rank in attendance.dead)
            cause = f"{_ranks(attendance.dead)} died (pid {pids})"
        elif attendance.left:
            cause = f"{_ranks(attendance.left)} left the group. Look there for an error or a skipped call"
        elif attendance.timed_out or not attendance.gave_up:
            kind = WaitTimeoutError
            waited = (
                f"{_ranks(attendance.timed_out)} timed out"
                if attendance.timed_out
                else f"timed out after {self.timeout:g} s"
            )
            if plan is _JOIN:
                cause = (
                    f"{waited}, and {_ranks(late)} of {self.size} never joined. All ranks must run on this "
                    "machine and in one job: start them from one parent, or give them one PYOBJSTORE_JOB"
                )
            else:
                cause = f"{waited} waiting for {_ranks(late)}. Make the same calls on all, or raise timeout"
        else:
            cause = f"{_ranks(attendance.gave_up)} gave up after another rank's failure"
        reason = lib.GROUP_GAVE_UP if attendance.anyone_gone else lib.GROUP_TIMED_OUT
        kind, message = self._end(kind, f"{plan.terms[0]} failed in group {self.name!r}: {cause}", reason)
        return kind(message)

    def _explain_mismatch(self, plan: Plan) -> str:
        """Every rank has seen the mismatch and comes here, so they can tell each other what they called."""
        terms = (plan.terms[0], f"{len(plan.terms) - 1} arrays", *plan.terms[1:])
        for index, term in enumerate(terms):
            said = self._gather(term)
            if len(set(said)) > 1:
                what = {0: "calls", 1: "lists"}.get(index, f"arrays (number {index - 2} of the call)")
                ranks = {text: [rank for rank, other in enumerate(said) if other == text] for text in said}
                versions = "; ".join(f"{text} on {_ranks(those)}" for text, those in ranks.items())
                return f"group {self.name!r} has mismatched {what}: {versions}. No data was changed"
        return f"group {self.name!r} has mismatched shapes or dtypes. No data was changed"

    def _gather(self, text: str) -> list[str]:
        texts = np.zeros(self.size, f"S{_TERM_BYTES}")
        texts[self.rank] = text.encode()[:_TERM_BYTES]
        plan = make_plan("sum", 0, (Layout("uint8", (texts.nbytes,), texts.nbytes),))
        self._wait_for_ranks(
            _run_one(self._membership.state, plan.passes[0][0], _from_buffer(BYTES, texts)), plan
        )
        return [bytes(each).decode(errors="replace") for each in texts]

    def _end(self, kind: type[Error], message: str, reason: int) -> tuple[type[Error], str]:
        """Leave for good, unless that has happened. Returns the first ending."""
        if self._leave.detach():  # true for one caller only
            _leave(self._membership, reason)
            self._ending = kind, message
        return self._ending or (kind, message)

    def _release_arena(self) -> None:
        if self._ending is not None and self._busy.acquire(False):  # if busy, that call releases it
            self._membership.release()
            self._busy.release()


def _remember(known: _Known, operands: Operands, option: object, plan: Plan) -> None:
    if (data := operands.single) is not None:
        if len(known) == _KNOWN_PLANS:
            known.clear()
        known[type(data), option, data.dtype, data.shape] = plan, plan.passes[0][0]


def _leave(membership: Membership, reason: int = lib.GROUP_LEFT) -> None:
    lib.group_leave(membership.state, reason)


def _disown_after_fork() -> None:
    """A forked child is not the rank: it must neither take part nor leave in its name."""
    for group in list(_groups):
        group._leave.detach()
        group._busy = threading.Lock()
        group._ending = (
            InvalidArgumentError,
            f"group {group.name!r} belongs to the process that this one forked from",
        )
        group._release_arena()


os.register_at_fork(after_in_child=_disown_after_fork)


def _ranks(ranks: list[int]) -> str:
    return f"rank{'' if len(ranks) == 1 else 's'} {', '.join(map(str, ranks))}"

"""Who reads from whom, while several machines fetch one object. The origin decides.

Each fetch checks in a few times a second with its progress, and is told its source. A link that sends one
copy at a time is as quick as it can be, so the machines that serve form a chain, and each passes blocks
on as they arrive:

    origin --> relay --> relay --> relay --> a machine that does not serve, or a slow one

A tree would be shallower, but a link that feeds two readers gives each half its rate. The price of a chain
is that one bad member holds up all behind it. Such a member is *bypassed*: its readers take its source.

There is no network and no clock in this file, so a simulation can drive it (tests/remote/simulation.py).
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from pyobjstore.remote._wire import CheckIn, Directions, Relay, block_bytes

_PERIOD_SECONDS = 0.2  # between one member's check-ins, at least
_EAGER_SECONDS = 0.03  # for one that is about to be moved, while the whole chain would wait for it
_CHECK_INS_PER_SECOND = 1000  # from all members together, at most
_SILENT_SECONDS = 2.0  # a member that is this late, and two periods more, has gone
_KEPT_SECONDS = 60.0  # for how long a finished relay is expected to have its copy
_LAP_SECONDS = 0.35  # a rate is measured over at least this long,
_LAP_BLOCKS = 8  # and until this many blocks have come, or should have
_FIRST_LAP_SECONDS_MAX = 2.0
_PACE_READERS = 3
_FAILURES_MAX = 3  # a member that gets nothing from so many relays in a row may be unable to reach any


class _Lap(NamedTuple):
    """The start of a measurement of one member's rate."""

    time: float
    received: int
    source_received: int


@dataclass(eq=False)
class _Member:
    relay: Relay | None = None  # None if it does not serve, or has failed a reader
    received: int = 0
    seen_at: float = 0.0
    source: _Member | None = None
    readers: list[_Member] = field(default_factory=list)
    lap: _Lap | None = None  # None until it has been told its source
    slow_laps: int = 0  # in a row
    slow_readers: int = 0
    failures: int = 0

    @property
    def passes_on(self) -> bool:
        return self.relay is not None and not self.slow_laps

    def read_from(self, source: _Member | None) -> None:
        if self.source is not None:
            self.source.readers.remove(self)
        self.source, self.lap = source, None
        if source is not None:
            source.readers.append(self)

    def bypass(self) -> None:
        for reader in list(self.readers):
            reader.read_from(self.source)
        self.read_from(None)

    def with_all_behind(self) -> set[_Member]:
        found = [self]
        for member in found:
            found += member.readers
        return set(found)


class Swarm:
    """The fetches of one object. Calls must not overlap."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._origin = _Member(received=nbytes)
        self._members: dict[bytes, _Member] = {}
        self._relays: dict[Relay, _Member] = {}
        self._origin_rates: dict[_Member, float] = {}  # of its latest readers
        self._swept_at = 0.0

    def is_over(self, now: float) -> bool:
        return now > self._swept_at + _KEPT_SECONDS

    def check_in(self, news: CheckIn, now: float) -> Directions:
        period = max(_PERIOD_SECONDS, len(self._members) / _CHECK_INS_PER_SECOND)
        if now > self._swept_at + period:
            self._forget_the_silent(now, period)
        if (member := self._members.get(news.fetch)) is None:
            member = self._members[news.fetch] = _Member()
            if news.relay is not None and news.relay not in self._relays:
                member.relay = news.relay
                self._relays[news.relay] = member
        if news.received > member.received and member.failures < _FAILURES_MAX:
            member.failures = 0
        member.received, member.seen_at = news.received, now
        if news.failed is not None:
            member.failures += 1
            if (failed := self._relays.get(news.failed)) is not None:
                self._retire(failed)
            if member.failures >= _FAILURES_MAX:
                member.read_from(self._origin)
        if member.lap is not None:
            self._end_lap(member, member.lap, now)
        if member.received >= self._nbytes:
            member.read_from(None)
            return Directions(None, period)
        if (source := member.source) is None:
            member.read_from(source := self._best_source(member))
        member.lap = member.lap or _Lap(now, member.received, source.received)
        return Directions(source.relay, _EAGER_SECONDS if self._must_take_turns(source) else period)

    @property
    def _pace(self) -> float:
        """Bytes a second that the origin can send. Nobody need be quicker, and under half of it is slow."""
        return max(self._origin_rates.values(), default=0.0)

    def _end_lap(self, member: _Member, lap: _Lap, now: float) -> None:
        """Moves the member if its rate calls for it. It does nothing while the lap is too short to tell."""
        source, seconds, gained = member.source, now - lap.time, member.received - lap.received
        assert source is not None
        missing = self._nbytes - member.received
        if seconds <= 0 or (missing and seconds < self._lap_seconds(gained)):
            return
        member.lap, rate = None, gained / seconds
        if source is self._origin and not member.slow_laps:  # or the slow would come to set the pace
            self._origin_rates.pop(member, None)
            self._origin_rates = dict([*self._origin_rates.items(), (member, rate)][-_PACE_READERS:])
        if missing <= rate * _LAP_SECONDS or member.failures >= _FAILURES_MAX:
            return
        # A member that has all that its source has is only waiting, however low its rate.
        was_waiting = (
            lap.source_received <= member.received
            and source.received - member.received <= self._pace * _LAP_SECONDS / 2
        )
        if rate >= self._pace / 2:
            member.slow_laps = 0
        if not was_waiting and rate * len(source.readers) < self._pace / 2:
            self._blame(member, source)
        elif self._must_take_turns(member) and missing > 3 * rate * _LAP_SECONDS:
            self._send_elsewhere(member, source)
        elif len(source.readers) > 1:
            self._spread(member, source)
        elif was_waiting and rate < self._pace / 2:
            self._leave_for_a_whole_copy(member)

    def _must_take_turns(self, member: _Member) -> bool:
        """If the first of a chain is slow, all are, and nothing shows it. So a few try that place."""
        is_first = member.source is self._origin and bool(member.readers)
        return is_first and len(self._origin_rates) < _PACE_READERS

    def _lap_seconds(self, gained: int) -> float:
        enough = _LAP_BLOCKS * block_bytes(self._nbytes)
        if self._pace and gained < enough:
            return max(_LAP_SECONDS, enough / self._pace)
        return _LAP_SECONDS if gained else _FIRST_LAP_SECONDS_MAX

    def _blame(self, member: _Member, source: _Member) -> None:
        """Either end may be the slow one. A good lap clears the reader; a second reader convicts a relay."""
        member.slow_laps += 1
        source.slow_readers += member.slow_laps == 1
        if member.slow_laps.bit_count() == 1:  # after 1, 2, 4... laps, since a move costs a little
            self._send_elsewhere(member, source)
        if source.slow_readers > 1 and source is not self._origin:
            self._retire(source)

    def _send_elsewhere(self, member: _Member, source: _Member) -> None:
        member.bypass()
        member.read_from(self._best_source(member, avoid=source))

    def _spread(self, member: _Member, source: _Member) -> None:
        """Leaves a source that has other readers, if that looks quicker."""
        best, missing = self._best_source(member), self._nbytes - member.received
        if best is not source and max(
            missing * (len(best.readers) + 1), self._nbytes - best.received
        ) < missing * len(source.readers):
            member.read_from(best)

    def _leave_for_a_whole_copy(self, member: _Member) -> None:
        """Each relay that has finished can start another chain, so a long one breaks up."""
        for source in self._sources(member):
            if source.received >= self._nbytes and not source.readers:
                return member.read_from(source)

    def _best_source(self, member: _Member, avoid: _Member | None = None) -> _Member:
        if member.failures >= _FAILURES_MAX:
            return self._origin
        barred = member.with_all_behind()

        def cost(source: _Member) -> tuple[int, int, int]:
            others = [reader for reader in source.readers if reader is not member]
            relays = sum(reader.passes_on for reader in others)
            # A relay lengthens the chain, and those at its end then move behind the newcomer.
            load = (relays, len(others)) if member.passes_on else (len(others), relays)
            return *load, -source.received

        allowed = [source for source in self._sources(member) if source not in barred and source is not avoid]
        idle = [source for source in allowed if not source.readers]
        return min(idle or allowed, key=cost, default=self._origin)

    def _sources(self, member: _Member) -> list[_Member]:
        """In order of preference among equals. The newest copy is the likeliest to be there still."""
        relays = [relay for relay in reversed(self._relays.values()) if not relay.slow_laps]
        # A newcomer may well be alone, and then the origin is the quickest. Others spare it.
        return (
            [self._origin, *relays]
            if member.source is None and not member.received
            else [*relays, self._origin]
        )

    def _retire(self, member: _Member) -> None:
        """It is nobody's source from now on."""
        if member.relay is not None:
            del self._relays[member.relay]
        member.relay = None
        member.bypass()

    def _forget_the_silent(self, now: float, period: float) -> None:
        self._swept_at = now
        for fetch, member in list(self._members.items()):
            if member.received < self._nbytes:
                has_gone = now > member.seen_at + _SILENT_SECONDS + 2 * period
            else:
                has_gone = not member.readers and (not member.relay or now > member.seen_at + _KEPT_SECONDS)
            if has_gone:
                self._retire(member)
                del self._members[fetch]

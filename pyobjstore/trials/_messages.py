"""What the driver and a worker say to each other.

worker                          driver
Ready                      -->
                           <--  Start                one for each attempt at a trial
Begun, Loaded              -->
Report, Output, ...        -->
                           <--  Verdict              after a Report that `waits`, or at any time to stop
Question                   -->
                           <--  Answer
Ended                      -->                       the worker is idle again
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from pyobjstore import Ref


class Channel(Protocol):
    """A worker's line to the driver. Several threads may send at once, but only one receives."""

    def send(self, message: Any) -> None:
        """Should not wait for the driver to read it, unless many are unread."""

    def poll(self, timeout: float = 0) -> bool:
        """Whether receive() would not wait."""

    def receive(self) -> Any:
        """Waits for the next message. Raises EOFError once the worker is dismissed."""


class Ready(NamedTuple):
    pass


class Start(NamedTuple):
    recipe: Ref[Any]  # a Recipe
    param_refs: dict[str, Ref[Any]]  # outside the recipe, which would copy those of other stores
    number: int
    attempt: int
    config: bytes  # see _configs.py
    config_refs: list[Ref[Any]]
    checkpoint: Ref[Any] | None
    step: int  # how many reports led up to that checkpoint
    seconds: float  # for which it has run so far
    directory: str | None  # the trial's folder, if the worker can reach it
    ranks: int


class Begun(NamedTuple):
    """From here on, the worker's death is the trial's failure."""


class Loaded(NamedTuple):
    """The trainable is about to be called. Sent only under a time limit, which counts from here."""


class Report(NamedTuple):
    metrics: dict[str, Any] | None  # None for a checkpoint alone
    checkpoint: Ref[Any] | None
    waits: bool  # true with every checkpoint
    last: bool  # the trial ends here whatever the verdict
    seconds: float  # by the worker's clock, which a busy driver does not disturb
    serial: int = 0  # counts the attempt's reports, so that a verdict can say which it is for


class Verdict(NamedTuple):
    stop: bool
    serial: int = 0


class Question(NamedTuple):
    """For the run's search, such as a suggestion of Optuna's. No engine needs to understand it."""

    frame: bytes
    refs: list[Ref[Any]]


class Answer(NamedTuple):
    frame: bytes
    refs: list[Ref[Any]]


class Output(NamedTuple):
    data: bytes


class Ended(NamedTuple):
    reason: str  # why it was cut short, if it was
    error: str | None  # a traceback
    seconds: float
    result: dict[str, Any] | None = None  # a function's last report, which saves a message
    obeyed: bool = False  # a verdict ended it, rather than its own course
    unwound: bool = False  # it was cut off in mid-code, so its process may hold what it had open
    pruned: bool = False  # it raised Optuna's TrialPruned
    warning: str | None = None


class Recipe(NamedTuple):
    """What all trials of a run have in common. It is stored once, and every attempt gets its own copy."""

    bundle: Any  # a shared function that gives the trainable and its params
    metric: str | None
    stop: dict[str, float]
    time_limit: float | None
    judged: bool  # every report that has the metric waits for a verdict
    checkpoint_every: int
    interval: int  # of a Population, else 0

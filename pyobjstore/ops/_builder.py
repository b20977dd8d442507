"""Find a build in the cache, or make it. A lock saves compiling twice, but the result never rests on it."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import time

from pyobjstore.errors import BuildError
from pyobjstore.ops import _cache, _compiler
from pyobjstore.ops._cache import Build
from pyobjstore.ops._checked_json import Fields, read_checked, write_checked
from pyobjstore.ops._inputs import Input, snapshot, unchanged, written_since
from pyobjstore.ops._lock import locked
from pyobjstore.ops._request import Request

logger = logging.getLogger("pyobjstore.ops")

_ATTEMPTS = 5
_QUIET_SECONDS = 1.0
_REMINDER_SECONDS = 60.0
_KERNEL_TICK_SECONDS = 0.01


class _EditedMeanwhile(Exception):
    """A file was written during the build, so nobody knows which version the compiler saw."""


def ensure_built(request: Request, cache: str) -> Build:
    seen: dict[str, Input] = {}
    for _ in range(_ATTEMPTS):
        key = request.key()
        request_folder = os.path.join(cache, f"{request.name}-{key}")
        try:
            return _cache.find_build(request_folder) or _build_in_turn(request, key, request_folder, seen)
        except _EditedMeanwhile as edited:
            culprit = edited.args[0]
        except OSError as error:
            raise _cache.unusable(cache, error) from error
    raise BuildError(
        f"{culprit!r} changed or vanished during each of {_ATTEMPTS} builds. Stop whatever writes it"
    )


def _build_in_turn(request: Request, key: str, request_folder: str, seen: dict[str, Input]) -> Build:
    failure_path = os.path.join(request_folder, "failure")
    old_failure = read_checked(failure_path)
    with locked(request_folder, _Waiter(request.sources[0])):
        if build := _cache.find_build(request_folder):
            return build
        # Repeat the error of a build that we waited for. The cause of an older error may be fixed by now.
        failure = read_checked(failure_path)
        if failure and failure != old_failure and unchanged(failure["inputs"]):
            raise BuildError(failure["message"])
        _cache.remove_abandoned(request_folder)
        with _cache.private_folder(request_folder) as folder:
            outcome, inputs = _compile(request, key, folder, seen)
            if outcome.error is None:
                absent = _compiler.shadowing_paths(request, outcome)
                manifest: Fields = {"sources": request.sources, "inputs": inputs, "absent": absent}
                return _cache.publish(folder, manifest)
        message = f"cannot build {', '.join(map(repr, request.sources))}: {outcome.error}"
        with contextlib.suppress(OSError):  # a full disk must not hide the compiler's message
            write_checked(failure_path, {"id": os.urandom(8).hex(), "message": message, "inputs": inputs})
        raise BuildError(message)


def _compile(
    request: Request, key: str, folder: str, seen: dict[str, Input]
) -> tuple[_compiler.Outcome, dict[str, Input]]:
    """Compile into `folder`, and describe the files read. They are added to `seen`, for a next attempt."""
    toolchain = _compiler.ask_compilers(request, folder)
    before = snapshot({*seen, *request.sources, *toolchain.files})
    if request.key() != key:
        raise _EditedMeanwhile(request.sources[0])
    start_ns = time.time_ns()
    time.sleep(_KERNEL_TICK_SECONDS)  # file times lag the clock by up to a tick
    logger.info("building %r", request.sources[0])
    outcome = _compiler.compile_library(request, toolchain, os.path.join(folder, _cache.LIBRARY))
    precompiled = _compiler.precompiled_headers(request)
    read = [*request.sources, *outcome.headers, *precompiled, *outcome.linked, *toolchain.files]
    inputs = snapshot(dict.fromkeys(read))
    seen.update(inputs)
    if edited := written_since(start_ns, before, inputs):
        raise _EditedMeanwhile(edited[0])
    return outcome, inputs


class _Waiter:
    """Never gives up waiting for the lock, and logs now and then who has it."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._start = time.monotonic()
        self._said_at = -math.inf

    def __call__(self, owner: str) -> bool:
        waited = time.monotonic() - self._start
        if waited >= max(_QUIET_SECONDS, self._said_at + _REMINDER_SECONDS):
            logger.warning(
                "waiting for %s, which is building %r (%.0f s so far)", owner, self._source, waited
            )
            self._said_at = waited
        return True

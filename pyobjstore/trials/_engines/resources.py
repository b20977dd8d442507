"""Resources, counted in integers so that three thirds, or ten tenths, are exactly one."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction

from pyobjstore import ResourceError
from pyobjstore.limits import format_size, parse_size

UNIT = 10**12  # one CPU, GPU, byte or custom item
Amounts = dict[str, int]  # in units; a name that is absent counts as zero

_BUILT_IN = ("cpu", "gpu", "memory")


def parse_request(resources: Mapping[str, object] | None, cpus: int = 1) -> Amounts:
    """One trial's needs: so many CPUs unless it says otherwise."""
    request = {"cpu": cpus * UNIT, **_parse(resources, "resources")}
    gpu = request.get("gpu", 0)
    if gpu > UNIT and gpu % UNIT:
        raise ResourceError(
            f"A trial asks for {describe({'gpu': gpu})}, but a fraction cannot span GPUs. "
            "Ask for part of one GPU, or for whole ones."
        )
    return {name: amount for name, amount in request.items() if amount}


def parse_total(total: Mapping[str, object] | None) -> Amounts:
    amounts = _parse(total, "total")
    if amounts.get("gpu", 0) % UNIT:
        raise ResourceError(f"total has {describe({'gpu': amounts['gpu']})}: give a whole number of GPUs.")
    return amounts


def _parse(amounts: Mapping[str, object] | None, argument: str) -> Amounts:
    if amounts is None:
        return {}
    if not isinstance(amounts, Mapping):
        raise ResourceError(f"{argument} must be a dict such as {{'cpu': 2, 'gpu': 0.5}}, not {amounts!r}.")
    parsed: Amounts = {}
    for given, value in amounts.items():
        if not isinstance(given, str) or not given:
            raise ResourceError(f"The keys of {argument} must be names such as 'cpu', not {given!r}.")
        name = given.lower() if given.lower() in _BUILT_IN else given
        if name in parsed:
            raise ResourceError(f"{argument} names {name!r} twice. Keep one.")
        parsed[name] = _to_units(name, value, argument)
    return parsed


def _to_units(name: str, value: object, argument: str) -> int:
    if name == "memory" and isinstance(value, str):
        try:
            return parse_size(value) * UNIT
        except ValueError as error:
            raise ResourceError(f"{argument} has memory={value!r}: {error}") from None
    if not isinstance(value, numbers.Real | Decimal) or not 0 <= float(value) < math.inf:
        raise ResourceError(f"{argument} has {name}={value!r}. An amount is a finite number, zero or more.")
    # The simplest fraction that the float stands for, rounded down: n shares of 1/n then always fit.
    units = math.floor(Fraction(str(value) if _is_narrow(value) else float(value)).limit_denominator() * UNIT)
    return max(units, 1) if value else 0


def _is_narrow(value: object) -> bool:
    """float32(0.1) is 0.10000000149 when widened, but prints as what was meant."""
    return getattr(value, "itemsize", 8) < 8


def natural(amounts: Amounts) -> dict[str, float]:
    """The amounts as users write them: CPUs, GPUs, bytes and items."""
    return {name: amount / UNIT if amount % UNIT else amount // UNIT for name, amount in amounts.items()}


def describe(amounts: Amounts) -> str:
    return ", ".join(
        f"{name}={format_size(int(value))}" if name == "memory" else f"{name}={value:.6g}"
        for name, value in natural(amounts).items()
    )


def thread_count(request: Amounts) -> int:
    return max(1, request.get("cpu", 0) // UNIT)


def require(request: Amounts, total: Amounts, place: str = "this machine") -> None:
    """Raise ResourceError unless the request fits into the total."""
    short = {name: total.get(name, 0) for name, amount in request.items() if amount > total.get(name, 0)}
    if short:
        raise ResourceError(
            f"Each trial asks for {describe(request)}, but {place} has {describe({**total, **short})}. "
            f"Ask for less {' and '.join(short)}, or declare what exists with total=."
        )


def how_many_fit(request: Amounts, total: Amounts) -> int:
    """Trials at once on one machine. Those that ask for nothing count as one CPU, lest all start at once."""

    def fit(name: str, wanted: int) -> int:
        if name == "gpu" and wanted < UNIT:  # a fraction never spans two devices
            return total.get(name, 0) // UNIT * (UNIT // wanted)
        return total.get(name, 0) // wanted

    return min(fit(name, wanted) for name, wanted in (request or {"cpu": UNIT}).items())

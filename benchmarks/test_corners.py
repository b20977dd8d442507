"""No slow corner: each case of corners/ at its usual size, at ten times that, under contention and
with huge pages refused.
"""

import contextlib
import ctypes

import pytest

import pyobjstore  # noqa: F401 - makes the rival part of this job
from benchmarks.corners import CASES
from benchmarks.corners.case import MEDIUM, SMALL
from benchmarks.corners.rival import rival
from benchmarks.measure import local_ray, stopwatch, timed_loop
from benchmarks.rows import Result

PR_SET_THP_DISABLE = 41
CONDITIONS = ("usual", "ten times", "contended", "no huge pages")
# Ten times the work may take fifteen times as long: the larger size falls out of a cache.
GROWTH_TARGET = 1 / 1.5
NEEDS = {
    "Trials": ["optuna", "tensorboardX"],
    "Trials on Ray": ["ray"],
    "Trainers": ["lightning", "transformers", "accelerate"],
    "torch": ["torch"],
    "joblib": ["joblib"],
}


def samples_of(calls, take_turn):
    """Ours and the peer's take turns, so that the machine's drift falls on both alike."""
    take_turn(False)
    if len(calls) == 1 and stopwatch(calls[0])[0] > 0.1 and (seconds := stopwatch(calls[0])[0]) > 0.1:
        return [[seconds]]
    for call in calls * 3:  # LMDB's memory is warm only from its fourth put
        call()
    samples = [[] for _ in calls]
    for _ in range(3):
        for is_peers, call in enumerate(calls):
            take_turn(is_peers)
            samples[is_peers] += timed_loop(call, rounds=2, seconds=0.006)
    take_turn(False)
    return samples


def time_cases(interface, condition):
    if condition == "no huge pages":  # inherited by every process that this one starts
        assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    figures = {}
    with (
        local_ray() if interface == "Trials on Ray" else contextlib.nullcontext(),
        rival((SMALL, MEDIUM)) if condition == "contended" else contextlib.nullcontext(bool) as take_turn,
    ):
        for case in (case for case in CASES if case.interface == interface):
            with case.prepare(case.size * (10 if condition == "ten times" else 1)) as calls:
                samples = samples_of(calls if case.peer else (calls,), take_turn)
                figures[case.name] = dict(zip(("ours", "peer"), samples, strict=False))
    return figures


@pytest.mark.parametrize("interface", dict.fromkeys(case.interface for case in CASES))
def test_interface(bench, interface):
    needs = ["lmdb", *NEEDS.get(interface, ())]
    runs = [
        bench.run("pyobjstore", time_cases, interface, condition, needs=needs) for condition in CONDITIONS
    ]
    for case in (case for case in CASES if case.interface == interface):
        figures = dict(zip(CONDITIONS, (run[case.name] for run in runs), strict=True))
        for condition, measured in figures.items():
            peers = [measured["peer"].named(case.peer)] if case.peer else []
            bench.row(row_name(case, condition), measured["ours"], peers, target=1 if peers else None)
        usual = figures["usual"]["ours"].value
        tenfold = Result("10x usual", usual and 10 * usual)
        bench.row(row_name(case, "growth"), figures["ten times"]["ours"], [tenfold], target=GROWTH_TARGET)


def row_name(case, condition):
    return f"{case.interface}: {case.name} ({condition})"

"""No slow corner: each case of corner_cases.py at its usual size, at ten times that, under contention and
with huge pages refused. `python -m benchmarks.test_corners` prints the saved rows as one line a case.
"""

import contextlib
import ctypes
import multiprocessing

import pytest

import pyobjstore
from benchmarks import report
from benchmarks.corner_cases import CASES, MEDIUM, SMALL
from benchmarks.measure import local_ray, random_array, stopwatch, timed_loop
from benchmarks.rows import Result

PR_SET_THP_DISABLE = 41
CONDITIONS = ("usual", "ten times", "contended", "no huge pages")
# Ten times the work may take fifteen times as long: the larger size falls out of a cache.
GROWTH_TARGET = 1 / 1.5


def churn(started):
    arrays = random_array(SMALL), random_array(MEDIUM)
    started.set()
    while True:
        for array in arrays:
            pyobjstore.put(array).get()


@contextlib.contextmanager
def contention():
    """Another process that puts and gets in the job's store as fast as it can."""
    spawn = multiprocessing.get_context("spawn")
    started = spawn.Event()
    rival = spawn.Process(target=churn, args=(started,))
    rival.start()
    try:
        assert started.wait(60)
        yield
    finally:
        rival.kill()
        rival.join()


def samples_of(call):
    if stopwatch(call)[0] > 0.1 and (seconds := stopwatch(call)[0]) > 0.1:
        return [seconds]
    return timed_loop(call, rounds=5, seconds=0.008)


def time_cases(interface, condition):
    if condition == "no huge pages":  # inherited by every process that this one starts
        assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    figures = {}
    with (
        local_ray() if interface == "Trials on Ray" else contextlib.nullcontext(),
        contention() if condition == "contended" else contextlib.nullcontext(),
    ):
        for case in (case for case in CASES if case.interface == interface):
            with case.prepare(case.size * (10 if condition == "ten times" else 1)) as calls:
                ours, peer = calls if case.peer else (calls, None)
                figures[case.name] = {"ours": samples_of(ours)}
                if peer and condition in CONDITIONS[:2]:
                    for _ in range(2):  # LMDB's memory is warm only from its fourth put
                        peer()
                    figures[case.name]["peer"] = samples_of(peer)
    return figures


@pytest.mark.parametrize("interface", dict.fromkeys(case.interface for case in CASES))
def test_interface(bench, interface):
    needs = ["lmdb", "ray"] if interface == "Trials on Ray" else ["lmdb"]
    runs = [
        bench.run("pyobjstore", time_cases, interface, condition, needs=needs) for condition in CONDITIONS
    ]
    for case in (case for case in CASES if case.interface == interface):
        usual, larger, contended, refused = (run[case.name] for run in runs)
        alone = usual["ours"].named("usual")
        tenfold = Result("10x usual", alone.value and 10 * alone.value)

        def row(condition, figures, peers, target=None, case=case):
            bench.row(f"{interface}: {case.name} ({condition})", figures["ours"], peers, target=target)

        if case.peer:
            row("usual", usual, [usual["peer"].named(case.peer)], 1)
            row("ten times, beside the peer", larger, [larger["peer"].named(case.peer)], 1)
        else:
            row("usual", usual, [])
        row("ten times", larger, [tenfold], GROWTH_TARGET)
        row("contended", contended, [alone])
        row("no huge pages", refused, [alone])


def as_markdown(rows):
    by_name = {row.name: row for row in rows}
    lines = [["Interface", "Call", *map(str.capitalize, CONDITIONS), "Peer", "Ratio, usual and ten times"]]
    lines.append(["---"] * len(lines[0]))
    for case in CASES:

        def cell(condition, text, case=case):
            row = by_name.get(f"{case.interface}: {case.name} ({condition})")
            if row is None or row.ours is None:
                return "not run"
            is_judged = (text is ratio) or condition == "ten times"
            return f"**{text(row)}**" if is_judged and row.verdict == "MISSED" else text(row)

        def ratio(row):
            return f"{row.ratio:.2g}x" if row.ratio < 10 else f"{row.ratio:.0f}x"

        times = [cell(condition, lambda row: report.quantity(row.ours, "s")) for condition in CONDITIONS]
        ratios = [
            cell(condition, ratio) for condition in ("usual", "ten times, beside the peer") if case.peer
        ]
        lines.append([case.interface, case.name, *times, case.peer or "", ", ".join(ratios)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    print(as_markdown(report.load()))

"""The benchmark harness: every benchmarks/test_<area>.py adds rows to one table of ratios.

    make bench                                     # everything
    pytest benchmarks/test_store.py -k cold        # some rows
    make bench-pages                               # write the saved rows into docs/benchmarks/

A contender is a module-level function. `bench.run` calls it in a new process, which is a job of its own
with the settings of tests/services.py, and waits for it. Its arguments and result travel as JSON. It sets
up, measures, verifies what it got, and returns a number, a list of samples (the median counts), or a
dict of either for several rows. Import heavy packages inside it. benchmarks/measure.py has the tools.

    def ours(nbytes):
        import pyobjstore
        array = random_array(nbytes)
        return {"put": timed(lambda: pyobjstore.put(array)), "memory": private_bytes()}

    def test_put(bench):
        us = bench.run("pyobjstore", ours, GIB)
        ray = bench.run("Ray", with_ray, GIB, needs=["ray"])   # shown as missing if it is not installed
        bench.row("Put, 1 GiB", us["put"], [ray["put"]], target=2)
        bench.row("Put, 1 GiB, memory", us["memory"], unit="B", limit=0.1 * GIB)

A row's ratio is how many times better we are than the best of its peers, so more is always better:

    target=2         at least twice as good           target=0.85   at least 85% of the peer's speed
    target=1 / 1.2   within 20% of the peer           limit=0.01    an absolute bound, in the row's unit
    neither          shown for information

Units are "s", "B" (bytes), "%" and "" (a count), where less is better, and "B/s" and "/s", where more is.
`nbytes=` shows a row of seconds as throughput. `Result("label", value)` makes a figure of your own, such
as a sum of two others' `.value`. A missed target is shown, but only a crash or a wrong result fails a test.

Rows are saved in .benchmarks/ratios.json, where a run replaces those of the tests that it ran.
pytest-benchmark gets every row as extra_info and each test's first row as its timing, so its
--benchmark-autosave and --benchmark-compare-fail work across commits.
"""

import pytest

from benchmarks import report
from benchmarks.contender import run_contender
from benchmarks.rows import Row

ROWS = pytest.StashKey()


class SampleClock:
    """pytest-benchmark's timer. It moves by the samples that a contender took in its own process."""

    now = 0.0

    @classmethod
    def read(cls):
        return cls.now

    @classmethod
    def advance(cls, seconds):
        cls.now += seconds


class Bench:
    run = staticmethod(run_contender)

    def __init__(self, node, benchmark):
        self._node = node
        self._benchmark = benchmark

    def row(self, name, ours, peers=(), *, unit="s", target=None, limit=None, nbytes=None):
        figures = {peer.label: peer.value for peer in peers}
        area = self._node.path.stem.removeprefix("test_")
        row = Row(self._node.nodeid, area, name, unit, ours.value, figures, target, limit, nbytes)
        self._node.config.stash.setdefault(ROWS, []).append(row)
        self._benchmark.extra_info[name] = row.to_json()
        if ours.samples and not (self._benchmark.stats or self._benchmark.disabled):
            self._replay([1 / sample if row.is_rate else sample for sample in ours.samples])
        return row

    def _replay(self, samples):
        remaining = iter(samples)
        SampleClock.now = 0.0
        self._benchmark.pedantic(lambda: SampleClock.advance(next(remaining)), rounds=len(samples))


@pytest.fixture
def bench(request, benchmark):
    return Bench(request.node, benchmark)


def pytest_configure(config):
    config.option.benchmark_quiet = True  # the table of ratios takes the place of its own


def pytest_collection_modifyitems(items):
    for item in items:
        if "bench" in item.fixturenames:
            item.add_marker(pytest.mark.benchmark(timer=SampleClock.read))
            item.add_marker(pytest.mark.timeout(0))  # each contender has its own


def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash.get(ROWS, []):
        report.save(rows)
        terminalreporter.write("\n" + report.as_text(rows))

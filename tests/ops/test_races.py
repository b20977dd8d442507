"""Many builders at once, with locks that work, fail or do nothing, and builders that die."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyobjstore import BuildError, ops
from tests.ops.support import ASK, answer
from tests.support import eventually, run_script, start_script

CROWD = """
import errno, fcntl, json, multiprocessing, sys
from pyobjstore import ops

source, cache, count, locks = sys.argv[1:]

def refuse(*_):
    raise OSError(errno.ENOLCK, "No locks available")

if locks != "work":
    fcntl.lockf = refuse if locks == "fail" else lambda *_: None

def ask():
    start.wait()
    try:
        library = ops.load([source], "int answer(void);", cache_dir=cache)
        results.put([library.answer(), str(library.path)])
    except Exception as error:
        results.put([None, str(error)])

import cffi.cparser
context = multiprocessing.get_context("fork")
start, results = context.Barrier(int(count)), context.Queue()
for _ in range(int(count)):
    context.Process(target=ask).start()
print(json.dumps([results.get(timeout=50) for _ in range(int(count))]))
"""


def crowd(source, cache, count, locks="work"):
    return json.loads(run_script(CROWD, source, cache, count, locks))


def gated(compiler, tmp_path):
    """Makes the compiler wait, for a minute at most, until the returned file exists."""
    gate = tmp_path / "gate"
    compiler.rewrite(before=f"for i in $(seq 3000); do [ -e '{gate}' ] && break; sleep 0.02; done")
    return gate


def test_64_processes_on_a_cold_cache_compile_once(source, cache, compiler):
    assert crowd(source, cache, 64) == [[42, str(ops.build([source]))]] * 64
    assert compiler.runs == 1


def test_threads_compile_once(source, compiler):
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(answer, [source] * 16)) == [42] * 16
    assert compiler.runs == 1


@pytest.mark.parametrize("locks", ["fail", "do nothing"])
def test_without_locks_everyone_gets_the_one_published_build(source, cache, compiler, locks):
    compiler.rewrite(before="sleep 0.5")
    results = crowd(source, cache, 8, locks)
    (entry,) = ops.list_cache()
    assert results == [[42, str(entry.path)]] * 8
    assert compiler.runs > 1
    assert not list(cache.glob("*/private-*"))


def test_a_waiter_names_the_builder_and_takes_over_when_it_is_killed(source, cache, compiler, tmp_path):
    gate = gated(compiler, tmp_path)
    with start_script(ASK, source, cache) as builder:
        eventually(lambda: compiler.runs == 1, 30)
        with start_script(ASK, source, cache, stderr=subprocess.PIPE) as waiter:
            assert f"waiting for process {builder.pid} on {os.uname().nodename}" in waiter.stderr.readline()
            builder.kill()
            builder.wait()
            eventually(lambda: compiler.runs == 2)  # while the orphaned compiler still lives
            gate.touch()
            assert waiter.communicate(timeout=30)[0] == "42\n"
    assert answer(source) == 42
    assert compiler.runs == 2
    assert [entry.state for entry in ops.list_cache()] == ["ready"]
    assert not list(cache.glob("*/private-*"))


def test_a_child_forked_during_a_build_does_not_keep_the_lock(source, cache, compiler, tmp_path):
    gate = gated(compiler, tmp_path)
    script = """
        import os, sys, threading
        from pyobjstore import ops
        threading.Thread(target=ops.build, args=[sys.argv[1]], kwargs={"cache_dir": sys.argv[2]}).start()
        sys.stdin.readline()
        if os.fork() == 0:
            print("forked", flush=True)
            print(ops.load(sys.argv[1], "int answer(void);", cache_dir=sys.argv[2]).answer(), flush=True)
            os._exit(0)
    """
    with start_script(script, source, cache) as builder:
        eventually(lambda: compiler.runs == 1, 30)
        print(file=builder.stdin, flush=True)
        assert builder.stdout.readline() == "forked\n"
        builder.kill()
        eventually(lambda: compiler.runs == 2)
        gate.touch()
        assert builder.stdout.readline() == "42\n"


def test_an_interrupted_build_leaves_nothing_in_the_way(source, cache, compiler, tmp_path):
    gate = gated(compiler, tmp_path)
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + ASK
    with start_script(script, source, cache, stderr=subprocess.PIPE) as builder:
        eventually(lambda: compiler.runs == 1, 30)
        builder.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in builder.communicate(timeout=30)[1]
    assert not list(cache.glob("*/private-*"))
    gate.touch()
    assert answer(source) == 42


def test_one_compile_error_reaches_every_waiter_and_mending_needs_no_clean_up(
    source, cache, compiler, tmp_path
):
    gate = gated(compiler, tmp_path)
    source.with_suffix(".h").write_text("#define ANSWER no_such_thing\n")
    askers = [start_script(ASK, source, cache, stderr=subprocess.PIPE)]
    eventually(lambda: compiler.runs == 1, 30)
    askers += [start_script(ASK, source, cache, stderr=subprocess.PIPE) for _ in range(3)]
    for waiter in askers[1:]:
        assert "waiting for" in waiter.stderr.readline()
    gate.touch()
    for asker in askers:
        errors = asker.communicate(timeout=30)[1]
        assert "BuildError" in errors and "no_such_thing" in errors
    assert compiler.runs == 1
    source.with_suffix(".h").write_text("#define ANSWER 7\n")
    assert answer(source) == 7


@pytest.mark.parametrize(
    ("suffix", "text"), [(".h", "#define ANSWER 7"), (".c", "int answer(void) { return 7; }")]
)
def test_a_file_edited_during_the_build_is_not_credited_with_the_old_result(source, compiler, suffix, text):
    edited = source.with_suffix(suffix)
    compiler.rewrite(after=f"grep -q 7 '{edited}' || echo '{text}' > '{edited}'")
    assert answer(source) == 7
    assert answer(source) == 7
    assert compiler.runs == 2


def test_a_file_that_never_stops_changing_is_named(source, compiler):
    compiler.rewrite(after=f"echo >> '{source.with_suffix('.h')}'")
    with pytest.raises(BuildError, match=r"answer\.h' changed"):
        answer(source)


def test_pruning_leaves_a_build_in_progress_alone(source, compiler, tmp_path):
    gate = gated(compiler, tmp_path)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(answer, source)
        eventually(lambda: compiler.runs == 1)
        assert ops.prune_cache(older_than=0) == []
        gate.touch()
        assert result.result() == 42
    assert compiler.runs == 1


def test_loads_succeed_while_the_cache_is_pruned_again_and_again(source):
    with ThreadPoolExecutor(2) as pool:
        results = [pool.submit(answer, source) for _ in range(20)]
        while not all(result.done() for result in results):
            ops.prune_cache(older_than=0)
            time.sleep(0.02)
    assert [result.result() for result in results] == [42] * 20

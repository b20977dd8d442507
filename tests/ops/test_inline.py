"""Ops written as text, and Libraries that travel to other processes and machines."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import pyobjstore
from pyobjstore import BuildError, InvalidArgumentError, ops, trials
from tests.namespaces import unshare
from tests.ops.conftest import CountingCompiler
from tests.support import fresh_env, run_script
from tests.trials.conftest import ENGINES
from tests.trials.ray_engine import two_nodes

ANSWER = "int answer(void);"
SOURCE = "int answer(void) { return 42; }"
UNPICKLE = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])).answer())"


def unpickled_answers(library, count=1, prefix=(), **env):
    env.setdefault("PYOBJSTORE_OP_CACHE", os.environ["PYOBJSTORE_OP_CACHE"])
    command = [*prefix, sys.executable, "-c", UNPICKLE, pickle.dumps(library).hex()]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": "/"}
    processes = [subprocess.Popen(command, env=fresh_env(**env), **options) for _ in range(count)]
    return [process.communicate()[0].splitlines()[-1] for process in processes]


def test_a_text_is_compiled_once_and_an_edited_one_again(compiler):
    first, again = (ops.load_inline(SOURCE, ANSWER) for _ in range(2))
    assert (first.answer(), again.answer(), compiler.runs) == (42, 42, 1)
    edited = ops.load_inline(SOURCE.replace("42", "VALUE") + " // é", ANSWER, flags=iter(["-DVALUE=7"]))
    assert (edited.answer(), first.answer(), compiler.runs) == (7, 42, 2)


def test_cxx(cache):
    source = '#include <algorithm>\nextern "C" void order(long *x, long n) { std::sort(x, x + n); }'
    numbers = np.array([3, 1, 2])
    ops.load_inline(source, "void order(long *, long);", language="c++").order(numbers, 3)
    assert numbers.tolist() == [1, 2, 3]


def test_a_compile_error_quotes_the_line_in_the_text(cache):
    with pytest.raises(BuildError, match=r"(?s)\.c:3:12: error.*return mistake;"):
        ops.load_inline("#include <math.h>\nint answer(void) {\n    return mistake;\n}", ANSWER)


def test_bad_arguments_are_named(source):
    with pytest.raises(InvalidArgumentError, match="'cuda'"):
        ops.load_inline(SOURCE, ANSWER, language="cuda")
    with pytest.raises(InvalidArgumentError, match=r"ops\.load takes files"):
        ops.load_inline(source, ANSWER)


def test_a_damaged_text_is_written_again_and_pruning_removes_unused_ones(cache):
    ops.load_inline(SOURCE, ANSWER)
    (text,) = cache.glob("inline/*.c")
    text.write_text(SOURCE.replace("42", "13"))
    assert ops.load_inline(SOURCE, ANSWER).answer() == 42
    with pytest.raises(BuildError):
        ops.load_inline("mistake", ANSWER)
    assert ops.prune_cache() == [] and list(cache.glob("inline/*.c")) == [text]
    assert len(ops.prune_cache(older_than=0)) == 1 and not text.exists()


def test_a_scripts_library_and_its_functions_reach_tasks_with_one_compile(compiler, cache):
    script = f"""
        import pyobjstore
        from pyobjstore import ops

        lib = ops.load_inline({SOURCE!r}, {ANSWER!r}, cache_dir={str(cache)!r})
        answer = lib.answer
        with pyobjstore.Executor(2) as pool:
            tasks = lambda: lib.answer(), lambda: answer(), lib.answer, pyobjstore.share(lambda: lib.answer())
            print([pool.submit(task).result() for task in tasks], pool.submit(lambda: lib).result().answer())
    """
    assert (run_script(script), compiler.runs) == ("[42, 42, 42, 42] 42\n", 1)


@pytest.mark.integration
def test_an_op_from_a_notebook_cell_reaches_tasks_and_trials_with_one_compile(compiler, cache, tmp_path):
    pytest.importorskip("IPython")
    cells = [
        "import pyobjstore\nfrom pyobjstore import ops, trials",
        f"lib = ops.load_inline({SOURCE!r}, {ANSWER!r}, cache_dir={str(cache)!r})",
        "task = pyobjstore.Executor(1).submit(lambda: lib.answer()).result()",
        "(trial,) = trials.run(lambda config: {'answer': lib.answer()}, [{}])",
        "print(task, trial.metrics)",
    ]
    script = f"""
        from IPython.core.interactiveshell import InteractiveShell

        for cell in {cells!r}:
            InteractiveShell.instance().run_cell(cell).raise_error()
    """
    output = run_script(script, env={"IPYTHONDIR": tmp_path}, cwd=tmp_path)
    assert (output.splitlines()[-1], compiler.runs) == ("42 {'answer': 42}", 1)


def test_a_pickle_keeps_its_code_when_the_source_is_edited(source, compiler):
    library = ops.load(source, ANSWER)
    source.with_suffix(".h").write_text("#define ANSWER 13\n")
    assert (unpickled_answers(library), compiler.runs) == (["42"], 1)
    assert pyobjstore.put({"op": library}).get()["op"].answer() == 42


def test_a_pruned_build_is_made_again_only_from_the_same_files(source, cache):
    library = ops.load(source, ANSWER)
    shutil.rmtree(cache)
    assert unpickled_answers(library) == ["42"]
    shutil.rmtree(cache)
    source.with_suffix(".h").write_text("#define ANSWER 13\n")
    with pytest.raises(BuildError, match=r"answer\.h' is not as it was"):
        pickle.loads(pickle.dumps(library))
    source.unlink()
    with pytest.raises(BuildError, match=r"answer\.c' is not here.*load_inline"):
        pickle.loads(pickle.dumps(library))


def test_another_machine_compiles_once_for_all_its_processes(cache, tmp_path):
    library = ops.load_inline(SOURCE, ANSWER)
    container = unshare("--pid", "--fork", "--mount-proc")
    theirs = CountingCompiler(tmp_path)
    answers = unpickled_answers(library, 4, container, CC=theirs.path, PYOBJSTORE_OP_CACHE=tmp_path / "other")
    assert (answers, theirs.runs) == (["42"] * 4, 1)


@pytest.fixture
def ray_engine():
    with two_nodes():
        yield


@pytest.mark.parametrize("engine", ENGINES)
def test_trials_take_a_library_as_a_parameter_or_in_a_closure(engine, cache, tmp_path, request):
    if engine == "ray":
        request.getfixturevalue("ray_engine")
    library = ops.load_inline(SOURCE, ANSWER, cache_dir=cache)
    shutil.rmtree(cache)  # as on a machine that has never built it

    def train(config, op):
        trials.report({"sum": op.answer() + library.answer(), "file": os.stat(op.path).st_ino})

    options = {"params": {"op": library}, "engine": engine, "directory": tmp_path / "experiment"}
    metrics = [trial.metrics for trial in trials.run(train, [{}] * 3, **options)]
    (entry,) = ops.list_cache()
    assert [(each["sum"], each["file"]) for each in metrics] == [(84, entry.path.stat().st_ino)] * 3

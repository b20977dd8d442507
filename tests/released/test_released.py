"""What e7ebbb6 stored of a script must open whole, for ever. Its functions are Python 3.11's bytecode."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import fresh_env

HERE = Path(__file__).parent


@pytest.fixture
def in_script(tmp_path):
    """Runs code at the end of the script that wrote the archive, in the folder where it is unpacked."""
    subprocess.run(["tar", "-xf", HERE / "e7ebbb6.tar.xz", "-C", tmp_path], check=True)
    (tmp_path / "store").rename(tmp_path / f"pyobjstore-{os.geteuid()}-released")

    def run(code):
        code = "store = pyobjstore.Store('released')\n" + textwrap.dedent(code) + "\nstore.check()"
        command = [sys.executable, HERE / "script.py", "run", code]
        subprocess.run(command, cwd=tmp_path, env=fresh_env(PYOBJSTORE_DIR=tmp_path), check=True, timeout=60)

    return run


def test_public_names_and_handles_load(in_script):
    in_script("""
        public = store.get("public")
        assert public.pop("get")(public.pop("put")(7)) == 7
        for name in public:
            assert public[name] == getattr(pyobjstore, name), name
        assert store.get("itself").get_or_put("versioned", int, version=("a", 1)).get() == 5
    """)


if sys.version_info[:2] == (3, 11):

    def test_plain_pickles_of_handles_load(in_script):
        in_script("""
            handles = pickle.load(open("handles.pickle", "rb"))
            assert handles["ref"].get().tolist() == [0, 1, 2, 3, 4]
            assert handles["store"].info().id == store.info().id
            assert handles["packed"][0] == "é" and handles["packed"][1].scaled() == 3
            assert handles["shared array"].array.tolist() == [0, 0]
            assert handles["function"](2) == handles["registry"].lookup("score")(2) == 6
        """)

    def test_an_interrupted_experiment_resumes_with_the_scripts_own_classes(in_script):
        in_script("""
            (trial,) = trials.load("run")
            assert trial.config == {"loss": Loss.L1} and trial.checkpoint == State(2)
            (trial,) = trials.run(train, [{"loss": Loss.L1}], directory="run", resume=True, progress=False)
            assert trial.history == [{"is_l1": True, "is_state": True}] * 3 and trial.checkpoint == State(3)
        """)

    def test_registered_functions_and_classes_load(in_script):
        in_script("""
            registry = pyobjstore.Registry(store=store)
            assert registry.lookup("State")(2).scaled() == 6 and registry.lookup("data").epoch == 4
            assert registry.lookup("shared")() == 15 and registry.lookup("rate")() == 7
        """)

import functools
import os
import shutil

import pytest

from pyobjstore import trials
from tests.trials.ray_engine import ray_cluster, ray_engine  # noqa: F401

_RAY = [pytest.mark.ray, pytest.mark.integration]
ENGINES = ["local", pytest.param("ray", marks=_RAY)]


def cases(names, everywhere, only_here):
    """Parametrizes a test that uses `run`. Only some cases go to Ray, where each takes a second to start."""
    rows = [("local", *row) for row in everywhere + only_here]
    rows += [pytest.param("ray", *row, marks=_RAY) for row in everywhere]
    return pytest.mark.parametrize(f"engine, {names}", rows, indirect=["engine"])


@pytest.fixture(params=ENGINES)
def engine(request):
    """Every test that uses this, or `run`, must hold wherever trials are placed."""
    if request.param == "ray":
        request.getfixturevalue("ray_engine")
    return request.param


@pytest.fixture(params=[*ENGINES, "inline"])
def run_anywhere(request, directory):
    """For what holds in the driver's own process too."""
    if request.param == "ray":
        request.getfixturevalue("ray_engine")
    return functools.partial(trials.run, engine=request.param, directory=directory)


@pytest.fixture(autouse=True)
def machine_without_gpus(tmp_path_factory, monkeypatch):
    """On a machine that has GPUs, every run would point out that they are not used."""
    program = tmp_path_factory.getbasetemp() / "no-gpus" / "nvidia-smi"
    program.parent.mkdir(exist_ok=True)
    if not program.exists():
        program.symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "experiment"


@pytest.fixture
def run(engine, directory):
    return functools.partial(trials.run, engine=engine, directory=directory)


@pytest.fixture
def run_here(directory, monkeypatch):
    """For what only this machine's engine does, and for what no engine has a part in."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return functools.partial(trials.run, directory=directory)

"""The model and the C name the same commits, in the same order."""

import re
from pathlib import Path

import pytest

from tests.model.mutants import MUTANTS

HERE = Path(__file__).parent

# Commits that the model leaves out, as (C function, field).
NOT_MODELLED = {
    ("table_grow", "count"): "the model's tables have a fixed size",
    ("process_add", "pid"): "a pid proves a death only where session locks do not work",
    ("folder_open", "spill_site"): "each process of the model knows whether it is an outsider",
    ("recover", "damaged"): "the model requires instead that recovery finds no damage",
}

_COMMIT_OR_CALL = r"COMMIT\((?:[^,(]|\([^()]*\))*?(\w+),|(\w+)\("


def steps_by_function(paths, head):
    """For each function, its commits ("COMMIT field") and the functions that it calls, as written."""
    steps = {}
    for path in paths:
        text = re.sub(r"(?s)/\*.*?\*/", "", path.read_text())
        for name, body in re.findall(rf"(?ms)^{head}(\w+)\([^{{;]*\) \{{([^\n]*\}}$|.*?^\}})", text):
            found = re.findall(_COMMIT_OR_CALL, body)
            steps.setdefault(name, []).extend(f"COMMIT {field}" if field else call for field, call in found)
    return steps


def commits_in(steps):
    return sorted((name, step.split()[1]) for name in steps for step in steps[name] if " " in step)


C_FILES = sorted((HERE.parents[1] / "csrc").glob("*.[ch]"))
IN_C = steps_by_function(C_FILES, r"\w[\w *]*?\b")
IN_MODEL = steps_by_function([HERE / "commits.pml"], "inline ")


def test_every_commit_of_the_c_is_in_the_model_and_no_other():
    written = sum(len(re.findall(r"(?<!define )COMMIT\(", path.read_text())) for path in C_FILES)
    assert len(commits_in(IN_C)) == written, "a commit is where this test does not see it"
    assert sorted([*commits_in(IN_MODEL), *NOT_MODELLED]) == commits_in(IN_C)


@pytest.mark.parametrize("function", IN_MODEL)
def test_the_c_function_takes_the_models_steps_in_the_models_order(function):
    assert function in IN_C
    steps = [step for step in IN_MODEL[function] if " " in step or step in IN_MODEL]
    remaining = iter(IN_C[function])
    assert all(step in remaining for step in steps), f"{steps} is not part of {IN_C[function]}"


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.mistake)
def test_the_mutant_still_fits_the_model(mutant):
    text = (HERE / mutant.file).read_text()
    assert mutant.change.apply(text) != text

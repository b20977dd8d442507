"""Runs the manual's examples. Each page's python blocks form one script, run in a scratch folder.

`<!-- no-run -->` on the line before a block leaves it out. Anywhere on a page, `<!-- needs: torch ray -->`
makes it an integration test, and `<!-- each block stands alone -->` makes a script of each block.
A block after `<!-- file: NAME -->` is saved under that name instead, and an sh block after `<!-- run -->`
is run after the script. The README's blocks are run by test_readme.py, and the serving guide's by
test_serving_guide.py.
"""

import codeop
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.services import offline_env
from tests.support import fresh_env

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(
    r"^(?P<skip><!-- (no-run|file: (?P<file>\S+)) -->\n+)?```python\n(?P<code>.*?)^```",
    re.MULTILINE | re.DOTALL,
)
COMMANDS = re.compile(r"^<!-- run -->\n+```sh\n(.*?)^```", re.MULTILINE | re.DOTALL)
STANDS_ALONE = "<!-- each block stands alone -->"


def script_of(text):
    """The page with all but its examples blanked, so that a traceback gives the page's own line numbers."""
    script = ""
    for block in BLOCK.finditer(text):
        if not block["skip"]:
            script += "\n" * (text.count("\n", 0, block.start("code")) - script.count("\n")) + block["code"]
    return script


def save_files_of(text, folder):
    for block in BLOCK.finditer(text):
        if block["file"]:
            (folder / block["file"]).write_text(block["code"], encoding="utf-8")


def pages_with_examples():
    for page in PAGES[1:]:
        text = page.read_text(encoding="utf-8")
        needs = " ".join(re.findall(r"<!-- needs:(.*?)-->", text)).split()
        marks = [pytest.mark.integration] * bool(needs) + [pytest.mark.ray] * ("ray" in needs)
        parts = [block[0] for block in BLOCK.finditer(text)] if STANDS_ALONE in text else [text]
        for part in filter(script_of, parts):
            yield pytest.param(part, needs, marks=marks, id=str(page.relative_to(ROOT)))


def run_in(folder, *command):
    env = fresh_env(**offline_env(folder), PYOBJSTORE_DIR=folder)
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(("text", "needs"), list(pages_with_examples()))
def test_the_examples_of_a_page_run(text, needs, tmp_path):
    if missing := [need for need in needs if not (shutil.which(need) or find_spec(need))]:
        pytest.skip(f"needs {', '.join(missing)}")
    (tmp_path / "page.py").write_text(script_of(text), encoding="utf-8")
    save_files_of(text, tmp_path)
    run_in(tmp_path, sys.executable, "page.py")
    for commands in COMMANDS.findall(text):
        run_in(tmp_path, "sh", "-ec", commands)


def test_examples_keep_their_line_numbers_and_marked_ones_are_left_out():
    page = "# Title\n```python\na = 1\n```\n<!-- no-run -->\n```python\nb = 2\n```\n```python\nc = 3\n```\n"
    assert script_of(page).splitlines() == ["", "", "a = 1", "", "", "", "", "", "", "c = 3"]


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/guides/*.md")), ids=lambda page: page.name)
def test_the_examples_of_a_guide_can_be_pasted_at_the_prompt(page):
    """Before Python 3.13, a block ends there at the first blank line, and at nothing else."""
    statement = ""
    for line in [*script_of(page.read_text("utf-8")).splitlines(), ""]:
        statement += line
        statement = "" if codeop.compile_command(statement) else statement + "\n"
    assert not statement


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_in_the_manual_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#:\s]*)#?([\w-]*)\)", re.sub(r"`.*?`", "", prose_of(page))):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(ROOT)}: {file}#{anchor}")
    assert not broken


def test_the_symptoms_that_troubleshooting_quotes_are_the_librarys_words():
    sources = [*ROOT.glob("pyobjstore/**/*.py"), *ROOT.glob("csrc/*.c")]
    words = re.sub(r'"\s*\n\s*f?"', "", "".join(source.read_text("utf-8") for source in sources))
    prose = re.sub(r"`.*?`", "", prose_of(ROOT / "docs/troubleshooting.md"))
    quotes = re.findall(r'"(.+?)"', prose)
    assert len(quotes) > 10
    assert [quote for quote in quotes if quote not in words] == []


def test_the_demo_verifies_its_workers_and_compares_with_pickling(tmp_path):
    output = run_in(tmp_path, sys.executable, ROOT / "examples/demo.py", "--size", "32MiB")
    assert re.search(r"pyobjstore +[\d.]+ s .*\npickling +[\d.]+ s .*\n\nResults verified", output)

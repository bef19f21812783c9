"""The manual's samples run, its links lead somewhere, and its API page is complete."""

import ast
import os
import re
import sysconfig
from fnmatch import fnmatchcase
from importlib import import_module
from importlib.util import find_spec

import pytest

from tests import jobs
from tests.sources import ROOT, modules, strings

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
API = (ROOT / "docs/api.md").read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def pages(with_torch):
    code = {page: "".join(blocks(page, "python")) for page in PAGES}
    return [x for x in PAGES if code[x] and bool(re.search(r"(import|from) (pop)?torch", code[x])) == with_torch]


def run_samples(page, folder):
    """Run a page's `python` blocks as one program, and then its `console` blocks as one shell script.

    A `python` block that starts with `# NAME.py` is saved under that name instead, for the script to run.
    """
    program, script = "", "".join(blocks(page, "console"))
    for block in blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)\n", block):
            (folder / name[1]).write_text(block, encoding="utf-8")
        else:
            program += block + "\n"
    (folder / "samples.py").write_text(program, encoding="utf-8")
    first = "pytest -q samples.py" if "\ndef test_" in program else "python samples.py"
    # `set -e` ignores a failure to the left of `&&`, so those commands get lines of their own.
    commands = [x.replace(" && ", "\n") for x in (first, *re.findall(r"^\$ (.*)", script, re.MULTILINE))]
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    with jobs.started(["bash", "-exc", "\n".join(commands)], {"PATH": path}, cwd=folder) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, output + errors
    return (output + errors).replace(f"{folder}/", "")


@pytest.mark.parametrize("page", pages(with_torch=False), ids=lambda page: page.name)
def test_the_samples_of_a_page_run_in_order(page, tmp_path):
    output = run_samples(page, tmp_path)
    if page.name == "testing.md":  # What the hunt prints, here and in the README, is what it really prints.
        shown = "".join([*blocks(page, "console"), *blocks(PAGES[0], "text")]).splitlines()
        assert [x for x in shown if not x.startswith("$") and re.sub(r" is -?\d\.\d.*", "", x) not in output] == []


@pytest.mark.timeout(900)  # The tutorial starts PyTorch a dozen times.
@pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")
@pytest.mark.parametrize("page", pages(with_torch=True), ids=lambda page: page.name)
def test_the_samples_that_need_pytorch_run_in_order(page, tmp_path):
    run_samples(page, tmp_path)
    if page.name == "tutorial.md":  # Its second job must really have stopped before the end.
        assert 0 < int(re.findall(r"step (\d+)", (tmp_path / "second.log").read_text())[-1]) < 220


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in re.findall(r"^#+ (.*)", prose, re.MULTILINE)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_find_their_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#([^)\s]+)", page.read_text(encoding="utf-8"))
    assert [f"{x}#{anchor}" for x, anchor in links if anchor not in anchors(page.parent / (x or page.name))] == []


def test_the_changelog_starts_with_this_version():
    (version,) = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(encoding="utf-8"), re.MULTILINE)
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.MULTILINE)[0] == version


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("module", ["poprep", "poprep.testing"])
def test_the_api_page_lists_exactly_the_public_names(module):
    section = API.partition(f"## `{module}`\n")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| `(\w+)`", section, re.MULTILINE)) == sorted(import_module(module).__all__)


def test_the_api_page_lists_exactly_the_environment_variables():
    listed = re.findall(r"`([A-Z][A-Z0-9]+_[A-Z_]*\*?)`", API.partition("## Environment variables")[2])
    used = {
        text
        for tree in modules().values()
        if re.search("environ|getenv", ast.dump(tree))
        for text in strings(tree)
        if re.fullmatch(r"[A-Z][A-Z0-9]+_[A-Z_]*", text)
    }
    used -= {"POPDIST_", "LOCAL_RANK", "LOCAL_SIZE", "MADV_REMOVE"}  # Parts of names, and a constant of `mmap`.
    assert [name for name in used if not any(fnmatchcase(name, pattern) for pattern in listed)] == []
    assert [pattern for pattern in listed if not any(fnmatchcase(name, pattern) for name in used)] == []


def test_messages_name_only_variables_that_exist():
    texts = [text for tree in modules().values() for text in strings(tree)]
    assert {name for text in texts for name in re.findall(r"POPREP_[A-Z_]+", text)} - set(texts) == set()


def test_no_message_sends_users_to_a_file_that_the_wheel_lacks():
    names = "|".join(re.escape(page.name) for page in PAGES)
    lacking = re.compile(rf"(?<![\w/])((docs|examples|benchmarks|tests)/\w|{names})")
    assert [(name, text) for name, tree in modules().items() for text in strings(tree) if lacking.search(text)] == []

"""Runs the manual's code blocks, page by page and in order, as a reader would."""

import re
import shlex

import pytest

import framework
from tests.support import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"(?:as\s`(?P<file>[\w.]+)`:\n\n)?```(?P<language>\w*)\n(?P<code>.*?)```", re.DOTALL
)
# Commands that other tests, or the run that these are part of, already cover.
COVERED = (
    "make ",
    "pip install ",
    "python -m benchmarks",
    "scripts/",
    "bash scripts/",
    "torchrun ",
)


def as_python(block):
    language, code = block["language"], block["code"]
    if block["file"]:
        refresh = "__import__('importlib').invalidate_caches()"
        return f"open({block['file']!r}, 'w').write({code!r})\n{refresh}"
    if language == "sh":
        commands = [
            shlex.split(line, comments=True)
            for line in code.splitlines()
            if not line.startswith(COVERED)
        ]
        assert all(command[:3] == ["python", "-m", "framework.codegen"] for command in commands)
        # In a checkout the generator is a top-level package; test_install runs it from a wheel.
        return "\n".join(
            f"assert __import__('codegen.__main__').__main__.main({c[3:]}) == 0" for c in commands
        )
    assert language in ("python", "text"), f"a {language!r} block would not be run"
    return code if language == "python" else ""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    text = page.read_text("utf-8")
    script = "\n".join(filter(None, map(as_python, BLOCK.finditer(text))))
    if script:
        (tmp_path / "page.py").write_text(script, "utf-8")
        python("page.py", cwd=tmp_path)


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"(?<!\[)\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    folders = ("framework", "codegen", "tests", "examples", "scripts", "benchmarks", "docs")
    files = [*ROOT.iterdir(), *(file for name in folders for file in (ROOT / name).rglob("*"))]
    paths = [file.as_posix() + "/" * file.is_dir() for file in files]
    paths += [f"/{block['file']}" for block in BLOCK.finditer(page.read_text("utf-8"))]
    named = re.findall(r"`(\w[\w/]*(?:/|\.(?:py|cuh?|sh|txt)))`", prose(page))
    assert [name for name in named if not any(x.endswith(f"/{name}") for x in paths)] == []


def test_the_readme_gives_the_cpu_figures_that_were_recorded():
    page = (ROOT / "docs/performance.md").read_text("utf-8")
    recorded = page.split("<!-- cpu best -->")[1].split("|")[0]
    best, common = re.findall(r"\*\*([\d.]+x)\*\*", recorded)
    cases, lost = re.search(r"(\d+) cases.*Slower than a peer: (\d+)", recorded, re.DOTALL).groups()
    for figure in (f"of {cases} forward", f"| {best} |", f"| {common} |", f"faster in {lost} of"):
        assert figure in prose(PAGES[0])
    assert [x for x in re.findall(r"\d+\.\d+x", prose(PAGES[0])) if x not in page] == []


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## (.*)", prose(ROOT / "CHANGELOG.md"), re.M)[1] == framework.__version__


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []

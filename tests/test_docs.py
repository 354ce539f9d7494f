"""Runs the manual's code blocks, page by page and in order, as a reader would."""

import re
import shlex

import pytest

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
def test_code_blocks_run_and_links_lead_somewhere(page, tmp_path):
    text = page.read_text("utf-8")
    for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", text)):
        assert (page.parent / link).exists(), link
    script = "\n".join(filter(None, map(as_python, BLOCK.finditer(text))))
    if script:
        (tmp_path / "page.py").write_text(script, "utf-8")
        python("page.py", cwd=tmp_path)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []

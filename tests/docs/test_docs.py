"""Runs the Python blocks of the README and the manual, and checks what the pages point to."""

import os
import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SOURCE_FILE = re.compile(r"`([\w/]+/\w+\.(?:py|rs))`")
SOURCE_FOLDERS = ["", "python/crossgrad", "python/crossgrad/_adapters", "crates/python/src"]


def path_of(page):
    return page.relative_to(ROOT).as_posix()


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)


def anchors_of(page):
    """As a repository's host makes them. The site's own build checks the links on the site."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::crossgrad.ConstantWeightWarning")
@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(text_of(p))], ids=path_of)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(page.parent if os.environ.get("CROSSGRAD_TEST_PLOTS") else tmp_path)
    module = types.ModuleType(f"docs_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    text = text_of(page)
    for block in BLOCK.finditer(text):
        # Padding makes a traceback's line numbers those of the page.
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], page, "exec"), vars(module))


def test_the_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{path_of(page)}: {path}#{anchor}")
    assert broken == []


def test_the_named_source_files_exist():
    missing = [
        f"{path_of(page)}: {name}"
        for page in PAGES
        for name in SOURCE_FILE.findall(prose_of(page))
        if not any((ROOT / folder / name).exists() for folder in SOURCE_FOLDERS)
    ]
    assert missing == []


def test_the_gallery_quotes_its_programs():
    page = ROOT / "docs" / "start" / "gallery.md"
    entries = re.findall(r"\]\(([\w./]+\.py)\).*?```py\n(.*?)```", text_of(page), re.DOTALL)
    assert len(entries) == len(list((ROOT / "docs" / "gallery").glob("*.py")))
    for path, quoted in entries:
        program = text_of(page.parent / path)
        assert [line for line in quoted.splitlines() if line.strip() not in program] == []


def test_the_readme_lists_every_page():
    readme = text_of(README)
    assert [path_of(page) for page in PAGES[1:] if f"({path_of(page)})" not in readme] == []

"""The manual's links lead somewhere, and the files and names that it mentions exist."""

import ast
import pkgutil
import re

import pytest

from comfy_nibble.commands.comfyui import PACK

PAGES = sorted(path for pattern in ("*.md", "docs/**/*.md", "web/docs/*.md") for path in PACK.glob(pattern))
SOURCE_FOLDERS = "benchmarks|commands|demo|docs|kernels|loaders|nodes|ops|parallel|quantize|scripts|tests|web"
SOURCE_PATH = re.compile(rf"(?<![\w./\\-])(?:{SOURCE_FOLDERS})/[\w./*-]*")
MADE_BY_A_RUN = {"demo/output"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(PACK).as_posix())


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"(?s)```.*?```", "", text_of(page))


def links(page):
    return re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def missing_paths(text):
    """Paths from the repository's root, outside of links. They may have wildcards."""
    mentioned = SOURCE_PATH.findall(re.sub(r"\]\([^)]+\)", "", text))
    paths = {path.rstrip("./") for path in mentioned} - MADE_BY_A_RUN
    return sorted(path for path in paths if not any(PACK.glob(path)))


def missing_names(text):
    """Dotted names that start with the package's, and what the Python examples import from it."""
    names = set(re.findall(r"\bcomfy_nibble(?:\.\w+)+", text))
    for example in re.findall(r"(?s)```python\n(.*?)```", text):
        for node in ast.walk(ast.parse(example)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("comfy_nibble"):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return sorted(name for name in names if not exists(name))


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


@each_page
def test_each_relative_link_has_its_file_and_heading(page):
    def is_broken(link):
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        return not target.exists() or (anchor and anchor not in anchors(target))

    assert list(filter(is_broken, links(page))) == []


@each_page
def test_each_source_path_exists(page):
    assert missing_paths(text_of(page)) == []


@each_page
def test_each_name_of_the_package_exists(page):
    assert missing_names(text_of(page)) == []


def test_a_wrong_path_or_name_is_noticed():
    text = (
        "See `ops/ggml.py`, ops/gone.py and `tests/*/gone_*.py`. Call `comfy_nibble.ops.ggml.gone`.\n"
        "```python\nfrom comfy_nibble.ops import ggml, lost\n```"
    )
    assert missing_paths(text) == ["ops/gone.py", "tests/*/gone_*.py"]
    assert missing_names(text) == ["comfy_nibble.ops.ggml.gone", "comfy_nibble.ops.lost"]


def test_the_index_lists_every_page():
    docs = PACK / "docs"
    index = docs / "README.md"
    listed = {docs / link for link in links(index)}
    assert listed == set(docs.rglob("*.md")) - {index}


def test_each_page_that_the_source_names_exists():
    sources = [path for folder in SOURCE_FOLDERS.split("|") for path in (PACK / folder).rglob("*.py")]
    missing = [
        (path.relative_to(PACK).as_posix(), page)
        for path in [*sources, PACK / "pyproject.toml"]
        for page in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", text_of(path))
        if not (PACK / page).exists()
    ]
    assert missing == []

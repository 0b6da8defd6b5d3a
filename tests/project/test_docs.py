"""The manual's links lead somewhere."""

import re

import pytest

from comfy_nibble.commands.comfyui import PACK

PAGES = sorted(path for pattern in ("*.md", "docs/*.md", "web/docs/*.md") for path in PACK.glob(pattern))


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_relative_link_has_its_file_and_heading(page):
    def is_broken(link):
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        return not target.exists() or (anchor and anchor not in anchors(target))

    assert list(filter(is_broken, re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)))) == []

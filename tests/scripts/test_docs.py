"""The manual, against the code and the files that it speaks of."""

import re
import runpy

import pytest

from tests.support.shell import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_list_of_flags_is_the_codes():
    script = runpy.run_path(str(ROOT / "scripts/flag_reference.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python scripts/flag_reference.py"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    for path in re.findall(
        r"[` ]((?:fp8|megatron/trainer|csrc|tests|scripts|benchmarks|examples)/[\w/.]*\w)", text
    ):
        assert (ROOT / path).exists(), path

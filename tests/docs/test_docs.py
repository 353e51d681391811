"""Every `python` block in the README and the manual runs, in order within its page."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxel

ROOT = Path(__file__).parents[2]
CODE_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


parametrize_pages = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix()
)


@parametrize_pages
def test_page_links_resolve(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", CODE_BLOCK_PATTERN.sub("", page.read_text())):
        assert (page.parent / link).exists()


@pytest.mark.slow
@parametrize_pages
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(CODE_BLOCK_PATTERN.findall(page.read_text()))
    exec(compile(source, str(page), "exec"), {"__name__": "example"})
    plt.close("all")


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    assert sorted(re.findall(r"^::: jaxel\.(\w+)$", text, re.MULTILINE)) == sorted(jaxel.__all__)


def test_every_error_and_status_is_explained():
    text = (ROOT / "docs/errors.md").read_text()
    errors = [name for name in jaxel.__all__ if name.endswith(("Error", "Warning"))]
    assert not [name for name in [*errors, *jaxel.Status.__members__] if f"`{name}`" not in text]


def test_the_citation_and_the_changelog_have_this_version():
    assert f"\nversion: {jaxel.__version__}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"\n## {jaxel.__version__}" in (ROOT / "CHANGELOG.md").read_text()

"""The manual as a site, with the README as its first page: make docs"""

import re

from sphinx.application import Sphinx

project = html_title = "Trainworks"
extensions = ["myst_parser"]
html_theme = "furo"
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs", "docs/*.md"]
myst_heading_anchors = 3


def add_menu(_: Sphinx, page: str, source: list[str]) -> None:
    """It follows the README's table of pages, so a page that is missing there fails the build."""
    if page == root_doc:
        pages = re.findall(r"\]\((\S+)\.md\)", source[0].partition("## Manual")[2])
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", *pages, "```"])


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_menu)

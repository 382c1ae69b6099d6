"""Sphinx configuration. The sources are the repository's Markdown files, with the README as the first page."""

import re
import shutil
from pathlib import Path

from docutils import nodes
from latex2mathml.converter import convert

import flowmorph

project = "flowmorph"
release = flowmorph.__version__
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**.md"]
exclude_patterns = [".*", "build"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "literal"  # docstrings quote code as Markdown does
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_param = False  # arguments that share a description stay together
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = html_copy_source = False
html_math_renderer = "mathml"  # browsers render MathML natively, so the site needs no network


def add_navigation(app, document_name, source):
    """Add a sidebar section for each heading under the README's "Manual", with the pages that its table links."""
    if document_name != root_doc:
        return
    manual = source[0].partition("\n## Manual\n")[2].partition("\n## ")[0]
    for section in manual.split("\n### ")[1:]:
        caption = section.splitlines()[0]
        pages = "\n".join(re.findall(r"\]\(([\w/-]+)\.md\)", section))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def write_mathml(writer, node):
    is_block = isinstance(node, nodes.math_block)
    mathml = convert(node.astext().strip(), display="block" if is_block else "inline")
    writer.body.append(f'<div style="padding: 0.7em 0">{mathml}</div>' if is_block else mathml)
    raise nodes.SkipNode


def copy_root_page_to_index(app, error):
    if error is None:
        shutil.copyfile(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("build-finished", copy_root_page_to_index)
    app.add_html_math_renderer("mathml", (write_mathml, None), (write_mathml, None))

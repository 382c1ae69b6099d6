"""A self-contained HTML page with its figures, metrics and histograms. All text is HTML-escaped."""

from __future__ import annotations

import base64
import io
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import uproot
from matplotlib.figure import Figure

from flowmorph.errors import StorageError
from flowmorph.io.output import write_group_atomically

_PAGE_PREFIX = '<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="flowmorph">\n'
_INDEX_FILE = "index.html"
_METRICS_FILE = "metrics.json"
_HISTOGRAMS_FILE = "histograms.root"
_FIGURE_DIRECTORY = "figures"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 1320px; margin: 2em auto; padding: 0 1em }
p { max-width: 60em; overflow-wrap: anywhere }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd }
h1.chapter { margin-top: 2em }
h3 { margin: 1.2em 0 0; font-size: 1.1em; overflow-wrap: anywhere }
h3 small { color: #555; font-weight: normal; margin-left: .8em; white-space: nowrap }
nav a { margin-right: 1.2em; white-space: nowrap }
.verdict { padding: .8em 1em; border-left: 6px solid #777; background: #f3f3f3; font-size: 1.1em }
.verdict.bad { border-color: #c62828; background: #fdecea }
.verdict.unsure { border-color: #b26a00; background: #fff6e0 }
.verdict.good { border-color: #2e7d32; background: #edf7ed }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums }
th, td { padding: .25em .9em; text-align: right; border-bottom: 1px solid #e4e4e4 }
.text { text-align: left; overflow-wrap: anywhere }
figure { display: inline-block; vertical-align: top; margin: .5em .4em }
img { max-width: 100% }
figcaption { font-size: .85em; color: #555 }
"""
_MAX_SLUG_LENGTH = 80
_PNG_WIDTH_BYTES = slice(16, 20)  # in the IHDR chunk
_DPI = 110
_CSS_PIXELS_PER_INCH = 96
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {"png": {}, "pdf": {"metadata": {"CreationDate": None}}}


def check_output_directory(directory: Path) -> None:
    """Check that a report can be written without overwriting anything but an earlier report.

    Args:
        directory: The output directory, which need not exist.

    Raises:
        StorageError: If `directory` is a file, or has an entry with the name of a report's file but no report.
    """
    if directory.exists() and not directory.is_dir():
        raise StorageError(f"the output {directory} is a file, not a directory.")
    for name in (_INDEX_FILE, _METRICS_FILE, _HISTOGRAMS_FILE, _FIGURE_DIRECTORY):
        path = directory / name
        if path.exists() and _list_existing_figures(directory) is None:
            raise StorageError(f"{path} exists and is no part of a flowmorph report. Choose another output directory.")


def _list_existing_figures(directory: Path) -> list[str] | None:
    """Return the relative paths of the figures that the report in `directory` links, or None if there is no report."""
    index_path = directory / _INDEX_FILE
    if not index_path.is_file():
        return None
    text = index_path.read_text(encoding="utf-8", errors="replace")
    if not text.startswith(_PAGE_PREFIX):
        return None
    return re.findall(rf'href="({_FIGURE_DIRECTORY}/[\w-]+\.(?:png|pdf))"', text)


def make_slugs(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to a string that is valid in a path and in a ROOT file, and unique even ignoring case."""
    slug_by_name: dict[str, str] = {}
    for name in names:
        slug = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_MAX_SLUG_LENGTH]
        while slug.casefold() in map(str.casefold, slug_by_name.values()):
            slug += "_"
        slug_by_name[name] = slug
    return slug_by_name


def _render_figure(figure: Figure) -> dict[str, bytes]:
    """Return the contents of the figure's file for each format in `_SAVE_OPTIONS`."""
    files = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `add_fallback_fonts` has logged these characters
        for file_format, options in _SAVE_OPTIONS.items():
            buffer = io.BytesIO()
            figure.savefig(buffer, format=file_format, dpi=_DPI, **options)
            files[file_format] = buffer.getvalue()
    return files


def _format_table_row(tag: str, cells: Sequence[str], text_columns: int) -> str:
    elements = []
    for index, cell in enumerate(cells):
        attributes = ' class="text"' if index < text_columns else ""
        elements.append(f"<{tag}{attributes}>{escape(cell)}</{tag}>")
    return f"<tr>{''.join(elements)}</tr>"


class Page:
    """An HTML page that is built by appending elements, and then written to a directory.

    Args:
        title: The page's title and first heading.
    """

    def __init__(self, title: str) -> None:
        self._elements = [
            _PAGE_PREFIX,
            f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>",
        ]
        self._figure_files: dict[str, bytes] = {}  # by their relative paths
        self._navigation_links: dict[int, list[str]] = {}  # by the index of their navigation bar in `_elements`

    def add_verdict(self, text: str, tone: str) -> None:
        """Append `text` in a box that is green, red or amber for the `tone` "good", "bad" or "unsure", or else grey."""
        self._elements.append(f'<p class="verdict {escape(tone)}">{escape(text)}</p>')

    def add_navigation(self) -> None:
        """Append a navigation bar with links to the following sections, up to the next navigation bar."""
        self._navigation_links[len(self._elements)] = []
        self._elements.append("")  # `write` replaces this placeholder

    def add_chapter(self, title: str) -> None:
        """Append the heading of one of several reports on the page."""
        self._elements.append(f'<h1 class="chapter">{escape(title)}</h1>')

    def add_section(self, title: str, text: str) -> None:
        """Append a section with the heading `title` and the first paragraph `text`."""
        anchor = f"section-{len(self._elements)}"
        if self._navigation_links:
            self._navigation_links[max(self._navigation_links)].append(f'<a href="#{anchor}">{escape(title)}</a>')
        self._elements.append(f'<h2 id="{anchor}">{escape(title)}</h2>')
        self.add_paragraph(text)

    def add_subheading(self, text: str, annotation: str) -> None:
        """Append the subheading `text`, followed by `annotation` in a smaller font."""
        self._elements.append(f"<h3>{escape(text)} <small>{escape(annotation)}</small></h3>")

    def add_paragraph(self, text: str) -> None:
        """Append a paragraph."""
        self._elements.append(f"<p>{escape(text)}</p>")

    def add_table(self, titles: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
        """Append a table.

        Args:
            titles: The column titles.
            rows: The cells of each row.
            text_columns: The number of leading columns that are left-aligned. The others are aligned as numbers.
        """
        header = _format_table_row("th", titles, text_columns)
        body = "".join(_format_table_row("td", row, text_columns) for row in rows)
        self._elements.append(f"<table>{header}{body}</table>")

    def add_figure(self, slug: str, caption: str, figure: Figure) -> None:
        """Append an embedded image, with links to its files.

        Args:
            slug: The stem of the files `figures/<slug>.png` and `figures/<slug>.pdf`, from `make_slugs`.
            caption: The text below the image.
            figure: The figure, which is rendered immediately.
        """
        content_by_format = _render_figure(figure)
        links = []
        for file_format, content in content_by_format.items():
            path = f"{_FIGURE_DIRECTORY}/{slug}.{file_format}"
            self._figure_files[path] = content
            links.append(f'<a href="{path}">{file_format.upper()}</a>')
        png = content_by_format["png"]
        width = int.from_bytes(png[_PNG_WIDTH_BYTES]) * _CSS_PIXELS_PER_INCH // _DPI
        source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        image = f'<img alt="{escape(caption)}" width="{width}" src="{source}">'
        self._elements.append(f"<figure>{image}<figcaption>{escape(caption)} {' '.join(links)}</figcaption></figure>")

    def write(self, directory: Path, metrics: Mapping[str, Any], histograms: Mapping[str, Any]) -> None:
        """Write index.html, metrics.json, histograms.root and figures/. If a write fails, nothing is changed.

        Args:
            directory: The output directory. An earlier report in it is replaced.
            metrics: The content of metrics.json.
            histograms: The content of histograms.root, by path.

        Raises:
            StorageError: If a file that is not part of a report would be overwritten.
        """
        check_output_directory(directory)
        obsolete_figures = set(_list_existing_figures(directory) or ()) - set(self._figure_files)
        for index, links in self._navigation_links.items():
            self._elements[index] = f"<nav>{' '.join(links)}</nav>"
        # The page is renamed first: it marks the directory as a report's, even if the process is then killed.
        files = {
            _INDEX_FILE: "\n".join(self._elements).encode(),
            _METRICS_FILE: json.dumps(metrics, indent=1).encode(),
            **self._figure_files,
        }
        with write_group_atomically([directory / name for name in (*files, _HISTOGRAMS_FILE)]) as temporary_paths:
            *file_paths, histograms_path = temporary_paths
            for path, content in zip(file_paths, files.values(), strict=True):
                path.write_bytes(content)
            with histograms_path.open("w+b") as stream, uproot.recreate(stream) as file:
                file.update(histograms)
        for name in obsolete_figures:
            (directory / name).unlink(missing_ok=True)

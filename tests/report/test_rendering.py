"""The files of a report page: their figures, their fonts, and their atomic replacement."""

import errno
import io
import itertools
import os
import re
import resource
import zlib

import hist
import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.image import imread

from flowmorph import plot
from flowmorph.correction.validation import binning
from flowmorph.report import fonts
from flowmorph.report.page import Page

CHINESE_NAME = "光子能量"


def make_comparison():
    rng = np.random.default_rng(0)
    return binning.fill_comparison(
        {stage: (np.float32(rng.normal(size=500)), np.ones(500)) for stage in plot.STAGE_LABELS}, [], 20
    )


def write_page(directory, figures):
    page = Page(", ".join(figures))
    for slug, figure in figures.items():
        page.add_figure(slug, slug, figure)
    page.write(directory, {"figures": list(figures)}, {"h": hist.Hist.new.Reg(3, 0, 1).Double()})


def render_pixels(figure):
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return imread(io.BytesIO(buffer.getvalue()))


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize("style", [None, "CMS"])
def test_page_has_savefig_pixels_and_pdf_text(tmp_path, style):
    look = plot.Look(style)
    with look.apply_style():
        write_page(tmp_path, {"hoe": plot.comparison(make_comparison(), "hoe", look=look)})
        expected = render_pixels(plot.comparison(make_comparison(), "hoe", look=look))
    np.testing.assert_array_equal(imread(tmp_path / "figures" / "hoe.png"), expected)
    streams = re.findall(rb"stream\n(x.*?)endstream", (tmp_path / "figures" / "hoe.pdf").read_bytes(), re.DOTALL)
    text_operands = re.findall(rb"\[(.*?)\] TJ", b"".join(map(zlib.decompress, streams)))
    assert b"hoe" in [b"".join(re.findall(rb"\((.*?)\)", operand)) for operand in text_operands]


@pytest.fixture
def font_directory(tmp_path, monkeypatch):
    """The only directory of system fonts. matplotlib's stored list has just its bundled ones."""
    bundled = [entry for entry in font_manager.fontManager.ttflist if "mpl-data" in entry.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", bundled)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: list(map(str, tmp_path.glob("*.ttf"))))
    monkeypatch.setattr(fonts, "_list_font_files", fonts._list_font_files.__wrapped__)
    monkeypatch.setattr(fonts, "_select_families", fonts._select_families.__wrapped__)
    return tmp_path


def write_square_font(path, characters):
    """Write a font, named after the file, in which each of `characters` is a filled square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for point in ((0, 900), (900, 900), (900, 0)):
        pen.lineTo(point)
    pen.closePath()
    builder = FontBuilder(1000, isTTF=True)
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "square"))
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.setupNameTable({"familyName": path.stem, "styleName": "Regular", "psName": path.stem})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


@pytest.mark.filterwarnings("error")
def test_plot_draws_chinese_name_with_installed_fonts(font_directory, caplog):
    write_square_font(font_directory / "FirstHalf.ttf", CHINESE_NAME[:2])
    write_square_font(font_directory / "SecondHalf.ttf", CHINESE_NAME[2:])
    (font_directory / "damaged.ttf").write_bytes(bytes(100))
    figure = plot.comparison(make_comparison(), CHINESE_NAME)
    label_strip = render_pixels(figure)[-32:, :, 0]  # matplotlib warns of each glyph that it lacks
    square_area = (0.9 * 11 * 110 / 72) ** 2
    assert (1 - label_strip).sum() == pytest.approx(4 * square_area, rel=0.15)
    figure.savefig(io.BytesIO(), format="pdf")
    assert "no installed font" not in caplog.text


@pytest.mark.parametrize(("character", "lengths"), [("a", [36, 4]), ("光", [18, 18, 4])])
def test_label_wraps_at_display_width(character, lengths):
    assert list(map(len, plot.format_label(40 * character).splitlines())) == lengths


@pytest.mark.filterwarnings("error")
def test_page_logs_characters_without_font(font_directory, caplog):
    write_page(font_directory / "report", {"name": plot.comparison(make_comparison(), "光 pt")})
    assert "no installed font has the characters '光'" in caplog.text


@pytest.mark.parametrize("has_earlier_report", [False, True])
@pytest.mark.parametrize("failing_index", range(5))
def test_page_changes_nothing_if_flush_fails(tmp_path, monkeypatch, has_earlier_report, failing_index):
    directory = tmp_path / "new" / "report"
    if has_earlier_report:
        write_page(directory, {"earlier": Figure((1, 1))})
    expected = read_tree(tmp_path)
    indices = itertools.count()

    def fail_once(descriptor):
        if next(indices) == failing_index:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(OSError, match="No space"):
        write_page(directory, {"later": Figure((1, 1))})
    assert read_tree(tmp_path) == expected


def test_page_keeps_earlier_report_if_last_write_fails(tmp_path):
    write_page(tmp_path, {"earlier": Figure((1, 1))})
    expected = read_tree(tmp_path)
    page = Page("later")
    page.add_figure("later", "later", Figure((1, 1)))
    histogram = hist.Hist.new.Reg(100_000, 0, 1).Double()
    histogram[...] = np.random.default_rng(0).random(100_000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            page.write(tmp_path, {}, {"h": histogram})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_tree(tmp_path) == expected

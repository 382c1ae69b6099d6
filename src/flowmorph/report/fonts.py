"""Fallback fonts for characters that a plot style's font lacks, such as Chinese branch names."""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

logger = logging.getLogger("flowmorph")


def add_fallback_fonts(figure: Figure) -> None:
    """Append installed font families to each text of `figure` whose own font lacks some of its characters.

    The families are stored in the text artists, so they also apply when the figure is saved outside a style context.
    Characters that no installed font has are logged.
    """
    for text in figure.findobj(Text):
        if text.get_text().isascii():
            continue
        font = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
        characters = frozenset(filter(str.isprintable, text.get_text()))
        missing = characters - _get_covered_characters(font, characters)
        if missing:
            text.set_fontfamily([*text.get_fontfamily(), *_select_families(missing)])


@cache
def _select_families(characters: frozenset[str]) -> list[str]:
    """Return font families that cover `characters`, chosen greedily so that a word is set in one font if possible."""
    coverage = {}
    for family, path in _list_font_files().items():
        with suppress(OSError, RuntimeError):  # uninstalled since matplotlib listed it
            coverage[family] = _get_covered_characters(FT2Font(path), characters)
    families = []
    missing = characters
    while missing:
        family = max(coverage, key=lambda name: len(coverage[name] & missing))
        if not coverage[family] & missing:
            logger.warning(f"no installed font has the characters {''.join(sorted(missing))!r}, so plots show boxes.")
            break
        families.append(family)
        missing -= coverage[family]
    return families


@cache
def _list_font_files() -> dict[str, str]:
    """Return {family: path of its most regular face}, with the sans-serif families first."""
    manager = font_manager.fontManager
    # matplotlib stores its font list on first use, and does not update it when a font is installed.
    for path in sorted(set(font_manager.findSystemFonts()) - {entry.fname for entry in manager.ttflist}):
        with suppress(OSError, RuntimeError, ValueError):  # a damaged file, or a bitmap font
            manager.addfont(path)

    def get_rank(entry: font_manager.FontEntry) -> tuple[bool, float, bool, str]:
        weight_distance = manager.score_weight("normal", entry.weight)
        return entry.style != "normal", weight_distance, "Sans" not in entry.name, entry.name

    paths: dict[str, str] = {}
    for entry in sorted(manager.ttflist, key=get_rank):
        if "LastResort" not in entry.name.replace(" ", ""):  # that font maps every character to a box
            paths.setdefault(entry.name, entry.fname)
    return paths


def _get_covered_characters(font: FT2Font, characters: frozenset[str]) -> frozenset[str]:
    return frozenset(character for character in characters if font.get_char_index(ord(character)))

"""Reading and validating a config, and evaluating its expressions."""

import pickle

import numpy as np
import pytest

from flowmorph import Config, FlowmorphError
from flowmorph.errors import ConfigError
from flowmorph.io.expression import Expression

CONFIG = """mc: {files: [dy/*.root], weight: genWeight}
data: {files: [données é/a.root]}
features: [r9, hoe]
conditions: [pt]
learning_rate: 0.001
max_rows: 1500000
"""


def load_config(directory, text, encoding="utf-8"):
    path = directory / "config.yaml"
    path.write_bytes(text.encode(encoding))
    return Config.from_file(path)


def test_relative_paths_resolve_against_config_directory(tmp_path):
    assert load_config(tmp_path, CONFIG).data[0].files == (str(tmp_path / "données é" / "a.root"),)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CONFIG, "utf-8-sig"),
        (CONFIG, "utf-16"),
        (CONFIG.replace("\n", "\r\n"), "utf-8"),
        (CONFIG.replace("0.001", "1e-3").replace("1500000", "1.5e6"), "utf-8"),
        (CONFIG.replace("[r9, hoe]", "r9, hoe"), "utf-8"),
        (CONFIG.replace(": ", ":\t").replace(", ", ",\t").replace("\n", "\t# a\tremark\n\t\n") + "\t", "utf-16"),
        (CONFIG.replace("[dy/*.root]", "dy/*.root").replace("[pt]", "pt"), "utf-8"),
        (CONFIG.replace("{files: [données é/a.root]}", "données é/a.root"), "utf-8"),
    ],
)
def test_config_accepts_encodings_and_short_forms(tmp_path, text, encoding):
    assert load_config(tmp_path, text, encoding) == load_config(tmp_path, CONFIG)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONFIG.replace("features", "feature"), "unknown key 'feature'. Did you mean 'features'"),
        (CONFIG.replace("weight", "weights"), "unknown key 'weights'. Did you mean 'weight'"),
        (CONFIG + "features: [r9]", "'features' is repeated on line 7"),
        (CONFIG.replace("[pt]", "[r9]"), "'r9' is listed twice"),
        (CONFIG + "bounds: {r8: [0, 1]}", "'r8' is not a feature"),
        (CONFIG + "bounds: {r9: [1, 0]}", "low below high"),
        (CONFIG + "point_masses: {r9: [1, 2, 3, 4, 5, 6, 7, 8, 9]}", "point_masses.r9: .*at most 8"),
        (CONFIG + "hidden: 100000", "hidden"),
        (CONFIG + "fits: 9", "fits times hidden may be at most 256"),
        (CONFIG + "cut: pt >", "cannot use the expression 'pt >'"),
        (CONFIG + "cut: !!python/name:os.getcwd", "not valid YAML"),
        (CONFIG + "cut: ! isEB", "starts with `!` on line 7 needs quotes"),
        (CONFIG + "bounds:\n\tr9: [0, 1]", r"'\\t' .* line 8"),
        (CONFIG + "batch_size: 1e11", "batch_size"),
        ("", "needs `key: value` lines"),
        ("conditions: [pt]", "features"),
    ],
)
def test_invalid_config_raises(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path, text)


def test_infinite_bound_becomes_none(tmp_path):
    config = load_config(tmp_path, CONFIG + "bounds: {r9: [0, .inf], hoe: [null, 1]}")
    assert config.bounds == {"r9": (0, None), "hoe": (None, 1)}


COLUMNS = {
    "pt": np.array([10.0, 30, 50, np.nan]),
    "Photon.eta": np.array([0.5, -2, 1, 0]),
    "bits": np.array([1, 2, 3, 0], np.uint8),
    "ok": np.array([True, True, False, False]),
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pt > 20 and abs(Photon.eta) < 1.5", [0, 0, 1, 0]),
        ("(pt > 20) & (abs(Photon.eta) < 1.5)", [0, 0, 1, 0]),
        ("pt > 20 && !ok || bits == 1", [1, 0, 1, 0]),
        ("20 < pt <= 30", [0, 1, 0, 0]),
        ("(bits & 2) != 0", [0, 1, 1, 0]),
        ("bits - 2 < 0", [1, 0, 0, 1]),
        ("ok & (pt ** 2 > 200)", [0, 1, 0, 0]),
        ("pt", [1, 1, 1, 0]),
    ],
)
def test_cut_evaluates_after_pickling(text, expected):
    assert pickle.loads(pickle.dumps(Expression(text))).evaluate_cut(COLUMNS, 4).tolist() == expected


@pytest.mark.parametrize(
    "text",
    [
        "open('x')",
        "pt.sum()",
        "pt[bits]",
        "pt[0:1]",
        "abs(pt)[0]",
        "[pt]",
        "lambda: 1",
        "'a'",
        "pt > 20 & bits",
        "abs(pt, pt)",
        "pt & 1",
        "-" * 3000 + "1",
    ],
)
def test_expression_rejects_non_arithmetic_syntax(text):
    with pytest.raises(FlowmorphError, match="cannot use the expression"):
        Expression(text)(COLUMNS, 4)

"""Exported C++ headers, built by real compilers with all warnings and with the address and UB sanitizers."""

import itertools
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_features
from support import exported
from support.helpers import make_mixed_features, train_small_model
from support.paths import FROZEN, REPOSITORY

import flowmorph
from flowmorph import Correction, FlowCorrector, FlowmorphError
from flowmorph.cli import main
from flowmorph.compiler.cpp.literals import format_literal
from flowmorph.correction.cpp import models
from flowmorph.correction.cpp.expressions import translate_expression
from flowmorph.io import expression
from flowmorph.runtime import randomness

# Quotes, a backslash, a comment end, a trigraph, a directive, non-ASCII text and a template placeholder.
UNSAFE_NAME = 'a "b" \\ */ ??/\n#error é $x'
ROW_COUNT = 601  # not a multiple of any SIMD width


class ExportedModel(NamedTuple):
    model: Any
    rows: dict
    header_path: Path


def make_rows(row_count, shift, seed):
    rng = np.random.default_rng(seed)
    rows = make_mixed_features(row_count, shift, seed)
    rows["eta"] = rng.uniform(-2.5, 2.5, row_count)
    rows["phi"] = rng.uniform(-3, 3, row_count)
    rows["extra"] = rng.integers(2**30, size=row_count)
    return rows | {UNSAFE_NAME: rows["rounded"], "abs(eta)": np.abs(rows["eta"])}


@pytest.fixture(scope="module")
def exported_models(tmp_path_factory):
    """{namespace: `ExportedModel`}, with all headers in one directory."""
    directory = tmp_path_factory.mktemp("cpp")
    mc, data = make_rows(6000, 0, 1), make_rows(6000, 1, 2)
    rows = make_rows(ROW_COUNT, 0, 3)
    features = ["smooth", "three", "count", "flag", UNSAFE_NAME]
    categories = {UNSAFE_NAME: "abs(eta) < 1.2 and (extra >> 28) & 1", "rest": "abs(eta) > 1.4"}
    trained_models = {
        "mixed": train_small_model(mc, data, features, ["c"], steps=100, replicas=2, within="smooth > -1 - 0.1 * c"),
        "categorized": train_small_model(
            mc, data, ["three", "smooth"], ["c", "abs(eta)"], steps=100, categories=categories
        ),
        "by_id": train_small_model(mc, data, ["three"], ["c"], steps=50, id=["extra", "c"], apply_to="c > -1"),
    }
    cases = {name: ExportedModel(model, rows, directory / f"{name}.hpp") for name, model in trained_models.items()}
    for name in ("format1_twins_gaps", "format2"):
        model = Correction.from_file(FROZEN / f"correction_{name}.safetensors")
        check_inputs = np.resize(model.arrays["check_inputs"].T, (ROW_COUNT, len(model.header.inputs))).T
        inputs = dict(zip(model.header.inputs, check_inputs, strict=True))
        cases[name] = ExportedModel(model, {"eta": rows["eta"], "phi": rows["phi"]} | inputs, directory / f"{name}.hpp")
    for case in cases.values():
        flowmorph.export(case.model, case.header_path)
    return cases


def require_compiler(name="g++"):
    return exported.find_compiler(name) or pytest.skip(f"there is no {name}")


def compile_source(directory, source, *flags):
    """Compile `source` to `directory / "program"`, and return the compiler's diagnostics."""
    (directory / "program.cpp").write_text(source)
    command = [require_compiler(), *exported.WARNINGS, *flags, "program.cpp", "-o", "program"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False).stderr


@pytest.mark.slow
@pytest.mark.parametrize("compiler_name", ["g++", "clang++"])
def test_headers_in_one_program_equal_python(exported_models, compiler_name):
    header_paths = [case.header_path for case in exported_models.values()]
    program = exported.build_program(
        require_compiler(compiler_name),
        header_paths,
        exported.SANITIZERS,
        names_with_extra_column=["categorized", "by_id"],
    )
    for name, case in exported_models.items():
        header = FlowCorrector(case.model).specs[0].model.header
        corrector = FlowCorrector(case.model, variations=True, replicas=bool(header.replicas))
        rows = exported.add_edge_case_rows(case.rows, corrector.inputs) | {"extra": case.rows.get("extra", 0)}
        expected = exported.correct_in_python(corrector, rows)
        assert np.mean(expected[0] != [rows[feature] for feature in corrector.features]) > 0.1
        tolerance = 1e-4 * np.array([[feature.sigma] for feature in header.features])
        for vector_bits in (512, 256, 0):
            batch_outputs, single_outputs = exported.run_program(program, name, corrector, rows, vector_bits)
            np.testing.assert_array_equal(batch_outputs, single_outputs)
            is_close = np.isclose(batch_outputs, expected, rtol=1e-6, atol=tolerance, equal_nan=True).all(axis=1)
            # Without FMA, a row at the edge of a point mass may differ.
            max_mismatch_count = 2 if vector_bits == 0 else 0
            assert (~is_close).sum() <= max_mismatch_count, (name, vector_bits)


@pytest.mark.slow
def test_header_names_exceptions_and_omitted_seed_columns(exported_models, tmp_path, capsys):
    model, rows, _ = exported_models["mixed"]
    model.save(tmp_path / "model")
    without_options = ["--without", "event", "--without", "eta", "--without", "phi"]
    assert main(["export", str(tmp_path / "model"), "-o", str(tmp_path / "my-2022.hpp"), *without_options]) == 0
    assert "my_2022" in capsys.readouterr().out

    overlapping = flowmorph.Categories.from_models({UNSAFE_NAME: "1", "rest": "1"}, {"rest": model, UNSAFE_NAME: model})
    flowmorph.export(overlapping, tmp_path / "overlap.hpp", apply_to="c > 0")

    broken_path = tmp_path / "broken.hpp"  # its strength is changed from 1 to 0.5, so it fails its check rows
    flowmorph.export(model, broken_path)
    hidden_size = model.header.hidden
    broken_path.write_text(broken_path.read_text().replace(f", 1.0, {hidden_size}L,", f", 0.5, {hidden_size}L,"))

    corrector = FlowCorrector(model)
    row = {name: np.float32(rows[name][rows["three"] == 0][:1]) for name in corrector.inputs} | {"c": np.float32([0.5])}
    input_literals = ", ".join(f"{float(values[0])}f" for values in row.values())
    source = f"""
        struct Model; struct Block; int get_value, fail;  // a user's names, which the headers also use internally
        #include "my-2022.hpp"
        #include "overlap.hpp"
        #include "broken.hpp"
        template <class Function> void print_exception(Function function) {{
          try {{ function(); }} catch (const std::runtime_error& error) {{ std::printf("%s|", error.what()); }}
        }}
        int main() {{
          float x[] = {{{input_literals}}}, y[5];
          void (*pointer)(const float*, std::uint64_t, float, float, float*) = broken::correct;
          print_exception([&] {{ pointer(x, 1, 0, 0, y); }});
          print_exception([&] {{ overlap::correct(x, 1, 0, 0, y); }});
          print_exception([&] {{ my_2022::correct(x, y, my_2022::replica(2)); }});
          my_2022::correct(x, x);
          std::printf("%s|%s|%d|%.9g %.9g", my_2022::digest, my_2022::input_names[4], broken::check(), x[0], x[1]);
        }}"""
    assert compile_source(tmp_path, source) == ""
    output = subprocess.check_output(tmp_path / "program", text=True)
    check_message, overlap_message, replica_message, digest, input_name, check_result, values = output.split("|")
    assert "check rows" in check_message
    assert "belongs to two" in overlap_message
    assert "no such replica" in replica_message
    assert (digest, input_name, check_result) == (model.digest, UNSAFE_NAME, "0")
    expected = corrector.correct(row)
    np.testing.assert_allclose(np.float32(values.split()), [expected["smooth"][0], expected["three"][0]], atol=1e-4)
    assert "without -ffast-math" in compile_source(tmp_path, '#include "broken.hpp"', "-Ofast", "-E")


@pytest.mark.parametrize("name", ["y1", "tm", "EOF"])  # a function, a type and a macro
def test_export_raises_if_c_library_declares_namespace(tmp_path, name):
    require_compiler()
    with pytest.raises(FlowmorphError, match=f"'{name}' cannot be a namespace.*standard headers"):
        flowmorph.export(FROZEN / "correction_format2.safetensors", tmp_path / f"{name}.hpp")
    assert not any(tmp_path.iterdir())
    assert flowmorph.export(FROZEN / "correction_format2.safetensors", tmp_path / f"{name}.h", namespace="EB") == "EB"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler_name", "flags"),
    [
        *itertools.product(["g++", "clang++"], ["-Ofast -fno-finite-math-only", "-freciprocal-math"]),
        ("g++", "-fno-signed-zeros"),
        ("clang++", "-fno-honor-nans"),
    ],
)
def test_header_rejects_unsafe_math_flags(compiler_name, flags):
    command = [require_compiler(compiler_name), "-std=c++17", "-fsyntax-only", *flags.split(), "-xc++", "-"]
    _, library = models.generate_library()
    result = subprocess.run(command, input=library, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "without -ffast-math" in result.stderr


@pytest.mark.slow
@pytest.mark.skipif(not get_host_cpu_features().get("fma"), reason="the bits are equal only on x86 with FMA")
@pytest.mark.parametrize("compiler_name", ["g++", "clang++"])
def test_header_is_bit_identical_to_python_with_fp_contraction(exported_models, compiler_name):
    model, rows, header_path = exported_models["format2"]
    flags = ["-O2", "-march=native", "-ffp-contract=fast"]
    program = exported.build_program(require_compiler(compiler_name), [header_path], flags)
    corrector = FlowCorrector(model, variations=True, replicas=bool(model.header.replicas))
    rows = exported.add_edge_case_rows(rows, corrector.inputs)
    for actual in exported.run_program(program, "format2", corrector, rows):
        np.testing.assert_array_equal(actual, exported.correct_in_python(corrector, rows))


EXPRESSION_COLUMNS = {
    "f": np.float32([0.8, -1.44, np.nan, 0, 2.5]),
    "d": np.float64([0.8, 3, -2, np.float32(0.8), -0.5]),
    "i": np.int16([7, -7, 0, 3, 32767]),
    "u": np.uint64([2**63 + 1, 4, 9, 0, 2**53 + 1]),
    "b": np.array([True, False, True, True, False]),
}
CPP_TYPES = {"f": "float", "d": "double", "i": "short", "u": "std::uint64_t", "b": "bool"}
BINARY_OPERATORS = ["+", "-", "*", "/", "%", "**", "<", "<=", ">", ">=", "==", "!=", "and", "or"]
OPERAND_PAIRS = [("f", "d"), ("i", "f"), ("i", "2")]
EDGE_CASE_EXPRESSIONS = [
    "f > 0.8",
    "f >= -1.44",
    "f == d",
    "u % 2",
    "i % -3",
    "i % 0",
    "(i >> 1) & 3 | b",
    "i << 20",
    "~b",
    "not f",
    "-i",
    "+f",
    "b + b",
    "(f > 0) + (d > 0) == 2",
    "b * f == 0.8",
    "i * i",
    "1 < i < 5",
    "sign(i)",
    "abs(u) % 2",
]


def format_column_definition(name, values):
    literals = [f"{value}ULL" if name == "u" else format_literal(value) for value in values.tolist()]
    elements = ", ".join(f"{CPP_TYPES[name]}({literal})" for literal in literals)
    return f"const {CPP_TYPES[name]} {name}_values[] = {{{elements}}};"


@pytest.mark.slow
def test_translated_expressions_equal_numpy(tmp_path):
    texts = [f"{name}({', '.join('fd'[: ufunc.nin])})" for name, ufunc in expression._FUNCTIONS.items()]
    texts += [f"{left} {operator} {right}" for operator in BINARY_OPERATORS for left, right in OPERAND_PAIRS]
    texts += EDGE_CASE_EXPRESSIONS

    definitions = "".join(format_column_definition(name, values) for name, values in EXPRESSION_COLUMNS.items())
    cpp_columns = {name: f"{name}_values[k]" for name in EXPRESSION_COLUMNS}
    body = ""
    for text in texts:
        code = translate_expression(expression.Expression(text), cpp_columns)
        body += f'for (int k = 0; k < 5; ++k) std::printf("%.17g ", double({code}));\n'
    namespace, library = models.generate_library()
    assert compile_source(tmp_path, f"{library}\nusing namespace {namespace};{definitions} int main() {{{body}}}") == ""

    results = np.float64(subprocess.check_output(tmp_path / "program").split()).reshape(-1, 5)
    for text, actual in zip(texts, results, strict=True):
        np.testing.assert_allclose(actual, expression.Expression(text)(EXPRESSION_COLUMNS, 5), rtol=3e-7, err_msg=text)
    assert results[texts.index("(f > 0) + (d > 0) == 2"), 0] == 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("2022.hpp", {}, "namespace"),
        ("class.hpp", {}, "namespace"),
        ("a.onnx", {}, "only C.. headers"),
        ("a.json", {"namespace": "a"}, "only C.. headers"),
        ("a", {}, "only C.. headers"),
        ("model", {}, "not an exported header"),
        ("a.hpp", {"without": ["pt"]}, "pt"),
    ],
)
def test_export_writes_nothing_for_invalid_arguments(model, tmp_path, name, options, message):
    model.save(tmp_path / "model")
    with pytest.raises(FlowmorphError, match=message):
        flowmorph.export(tmp_path / "model", tmp_path / name, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert Correction.from_file(tmp_path / "model").digest == model.digest


def mix_splitmix64(word):
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB % 2**64
    return word ^ (word >> 31)


def compute_documented_key(labels, values):
    """Return an object's key by the formula in docs/model-file.md."""
    state = 0
    for label in labels:
        state = mix_splitmix64((state + label + 1) % 2**64)
    for index, value in enumerate(values):
        bits = int((value + 0).view(np.uint32))  # adding 0 converts -0.0 to 0.0
        state += bits * (mix_splitmix64(index + 1) | 1)
    return mix_splitmix64(state % 2**64)


def test_documented_random_numbers_match_formula_and_implementation():
    page = (REPOSITORY / "docs" / "model-file.md").read_text()
    table_rows = page.partition("| Labels | Values | Key |")[2].partition("\n\n")[0].splitlines()[2:]
    assert len(table_rows) >= 4
    for table_row in table_rows:
        cells = [cell.strip(" `") for cell in table_row.strip("|").split("|")]
        label_list, value_list, key, seed, name, salt, uniform = cells
        labels = [int(label) for label in label_list.split(",") if label]
        values = np.float32([value for value in value_list.split(",") if value])

        label_columns = [np.array([label % 2**64], np.uint64) for label in labels]
        keys = randomness.compute_row_keys(label_columns, list(values[:, None]), 1)
        assert int(key, 16) == compute_documented_key(labels, values) == keys[0]

        salts = randomness.make_salts(int(seed), [name])
        assert int(salt, 16) == salts[0]

        expected_uniform = ((mix_splitmix64((int(key, 16) + int(salt, 16)) % 2**64) >> 41) + 0.5) / 2**23
        assert np.float32(uniform) == expected_uniform == randomness.draw_uniforms(keys, salts)[0, 0]

"""Compile exported headers into a program and run it on NumPy arrays, and run scripts in ROOT's Python."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from string import Template

import numpy as np

from flowmorph import FlowCorrector, Summary
from flowmorph.aliases import Array

PYROOT = os.environ.get("FLOWMORPH_PYROOT") or (find_spec("ROOT") and sys.executable)
WARNINGS = ["-std=c++17", "-Wall", "-Wextra", "-Werror"]
SANITIZERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

# The program takes a namespace and an object count as arguments, and reads its columns from stdin.
_MAIN_PROLOGUE = """
#include <string>
#include <thread>
#include <vector>
template <class T> std::vector<T> read_values(std::size_t count) {
  std::vector<T> values(count);
  if (std::fread(values.data(), sizeof(T), count, stdin) != count) std::abort();
  return values;
}
int main(int, char** arguments) {
  const std::string name = arguments[1];
  const std::size_t count = std::stoul(arguments[2]);
  const auto event = read_values<std::uint64_t>(count);
  const auto eta = read_values<float>(count);
  const auto phi = read_values<float>(count);
  [[maybe_unused]] const auto extra = read_values<std::int32_t>(count);
"""
# For each variant, this writes all results of `correct_many` on two threads, and then all results of `correct`.
_HEADER_BRANCH = Template("""
  if (name == "$name") {
    using namespace $name;
    auto inputs = read_values<float>(count * n_inputs);
    std::vector<float> outputs(count * n_features);
    if (!check()) return 1;
    for (int index = 0; index < 3 + int(n_replicas); ++index) {
      const Variant variant = index < 3 ? Variant(index) : replica(index - 3);
      auto correct_range = [&](std::size_t i, std::size_t size) {
        correct_many(size, &inputs[i * n_inputs], &event[i], &eta[i], &phi[i], &outputs[i * n_features] $extra_array,
                     variant);
      };
      std::thread worker(correct_range, 0, count / 2);
      correct_range(count / 2, count - count / 2);
      worker.join();
      std::fwrite(outputs.data(), sizeof(float), outputs.size(), stdout);
      for (std::size_t i = 0; i < count; ++i)
        correct(&inputs[i * n_inputs], event[i], eta[i], phi[i], &outputs[i * n_features] $extra_value, variant);
      std::fwrite(outputs.data(), sizeof(float), outputs.size(), stdout);
    }
  }
""")


def find_compiler(name: str) -> str | None:
    """Return the path of the compiler `name`, from PATH or from ROOT's environment, or None."""
    return shutil.which(name) or shutil.which(name, path=os.environ.get("FLOWMORPH_ROOT_BIN"))


def build_program(
    compiler_path: str, headers: Sequence[Path], flags: Sequence[str], names_with_extra_column: Sequence[str] = ()
) -> Path:
    """Compile one program that includes all `headers`, and return its path.

    Each header's namespace is its stem. Those in `names_with_extra_column` take the column "extra" too.
    """
    includes = ""
    branches = ""
    for header in headers:
        has_extra_column = header.stem in names_with_extra_column
        includes += f'#include "{header.name}"\n'
        branches += _HEADER_BRANCH.substitute(
            name=header.stem,
            extra_array=", &extra[i]" if has_extra_column else "",
            extra_value=", extra[i]" if has_extra_column else "",
        )
    source = headers[0].with_name("main.cpp")
    source.write_text(includes + _MAIN_PROLOGUE + branches + "}\n")
    program = source.with_name(f"main_{Path(compiler_path).name}")
    vector_bits_flag = '-DFLOWMORPH_VECTOR_BITS=std::atoi(std::getenv("BITS"))'  # one build serves all SIMD widths
    subprocess.run([compiler_path, *WARNINGS, *flags, vector_bits_flag, "-pthread", source, "-o", program], check=True)
    return program


def run_program(
    program: Path, name: str, corrector: FlowCorrector, rows: Mapping[str, Array], bits: int = 512
) -> tuple[Array, Array]:
    """Run the header `name` of `program` on `rows`, with SIMD vectors of at most `bits` bits.

    Returns the outputs of `correct_many` and of `correct`, each of shape `(n_variants, n_features, n_rows)`.
    """
    row_count = len(rows["event"])
    columns = [
        rows["event"].astype(np.uint64),
        rows["eta"].astype(np.float32),
        rows["phi"].astype(np.float32),
        np.broadcast_to(rows.get("extra", 0), row_count).astype(np.int32),
        np.stack([rows[input_name] for input_name in corrector.inputs], axis=1, dtype=np.float32),
    ]
    stdin = b"".join(column.tobytes() for column in columns)
    stdout = subprocess.check_output([program, name, str(row_count)], input=stdin, env={"BITS": str(bits)})
    outputs = np.frombuffer(stdout, np.float32).reshape(-1, 2, row_count, len(corrector.features))
    batch_outputs, single_outputs = outputs.transpose(1, 0, 3, 2)
    return batch_outputs, single_outputs


def correct_in_python(corrector: FlowCorrector, rows: Mapping[str, Array]) -> Array:
    """Return the outputs of `corrector` for `rows`, of shape `(n_variants, n_features, n_rows)`."""
    outputs = np.stack(list(corrector.correct(rows, summary=Summary()).values()), dtype=np.float32)
    return outputs.reshape(-1, len(corrector.features), outputs.shape[1])


def add_edge_case_rows(rows: Mapping[str, Array], input_names: Sequence[str]) -> dict[str, Array]:
    """Return `rows` as float32, with event numbers beyond int64 and eight edge cases in each of `input_names`."""
    columns = {name: values.astype(np.float32) for name, values in rows.items()}
    for index, name in enumerate(input_names):
        values = columns[name]
        low, high = values.min(), values.max()
        edge_cases = [np.nan, np.inf, -np.inf, 3 * high - 2 * low, 3 * low - 2 * high, 3e38, -3e38, -0.0]
        start = index * len(edge_cases)
        values[start : start + len(edge_cases)] = edge_cases
    return columns | {"event": np.arange(len(columns["eta"]), dtype=np.uint64) // 2 + 2**63}


def run_pyroot(directory: Path, *arguments: object) -> str:
    """Run ROOT's Python in `directory` with this environment's packages, and return its last line of output."""
    if not PYROOT:
        sys.exit("Set FLOWMORPH_PYROOT to a Python of this version that can import ROOT.")
    package_paths = [path for path in sys.path if "site-packages" in path or not path.startswith(sys.base_prefix)]
    environment = os.environ | {
        "PATH": f"{Path(PYROOT).parent}:{os.environ['PATH']}",
        "PYTHONPATH": ":".join(package_paths),
    }
    command = [PYROOT, *map(str, arguments)]
    return subprocess.check_output(command, cwd=directory, env=environment, text=True).splitlines()[-1]

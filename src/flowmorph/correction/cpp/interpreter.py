"""Declare generated C++ to ROOT's interpreter, and compile the kernel into a cached shared library."""

from __future__ import annotations

import logging
import platform
import subprocess
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path

from flowmorph.checksums import append_checksum, has_valid_checksum
from flowmorph.compiler.cpp.targets import EXTERNAL_KERNEL_MACRO
from flowmorph.correction.cpp.models import compute_fingerprint, generate_library
from flowmorph.errors import FlowmorphError
from flowmorph.io.output import get_cache_directory, write_atomically

logger = logging.getLogger("flowmorph")


@cache
def declare_source(source: str) -> None:
    """Declare `source` to ROOT's interpreter, at most once in a process.

    Raises:
        FlowmorphError: if it does not compile.
    """
    if not import_module("ROOT").gInterpreter.Declare(f"#pragma cling optimize(2)\n#include <ROOT/RVec.hxx>\n{source}"):
        raise FlowmorphError("this release of ROOT cannot compile the correction; see its diagnostics above.")


@cache
def declare_library() -> str:
    """Declare the C++ that all models share, and return its namespace.

    The kernel is built with the compiler that built ROOT. The interpreter is the fallback: it gives identical values,
    but takes three times as long, since it keeps few values in registers.
    """
    namespace, source = generate_library()
    try:
        # Taking the address of the inline function makes the compiler emit its symbol.
        _load_shared_library(f"{source}\nauto* {namespace}_entry_point = &{namespace}::select_kernel;\n")
        source = f"#define {EXTERNAL_KERNEL_MACRO}\n{source}\n#undef {EXTERNAL_KERNEL_MACRO}"
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning("the correction runs in ROOT's interpreter, which is slower, as compilation failed: %s", error)
    declare_source(source)
    return namespace


def _load_shared_library(source: str) -> None:
    """Load `source` as a shared library from the user's cache. Compile it if that file is missing or damaged."""
    system = import_module("ROOT").gSystem
    command = [Path(system.GetBuildCompiler()).name, "-std=c++17", "-O2", "-fPIC", "-shared", "-xc++", "-"]
    toolchain = system.GetBuildCompilerVersionStr(), platform.machine(), platform.libc_ver()
    path = get_cache_directory() / f"kernel_{compute_fingerprint(repr((source, command, toolchain)))}.so"
    with tempfile.TemporaryDirectory() as build_directory:
        if not has_valid_checksum(path):
            build_path = Path(build_directory, path.name)
            subprocess.run([*command, "-o", build_path], input=source.encode(), check=True)
            try:
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(append_checksum(build_path.read_bytes()))
            except OSError as error:
                logger.warning("the compiled kernel cannot be cached, so each process compiles it: %s", error)
                path = build_path
        if system.Load(str(path)) < 0:
            raise OSError(f"ROOT cannot load {path}")

"""Check that a name is free for a global C++ namespace."""

from __future__ import annotations

import shutil
import subprocess
from functools import cache

# In current C libraries, <csignal> also includes <unistd.h>.
_C_HEADERS = (
    "cassert cctype cerrno cfenv cfloat cinttypes climits clocale cmath csetjmp csignal cstdarg cstddef cstdint cstdio "
    "cstdlib cstring ctime cwchar cwctype pthread.h"
)


@cache
def conflicts_with_c_library(name: str) -> bool:
    """Return whether the standard headers declare the identifier `name` as a global function, object, type or macro.

    These names depend on the platform, so the C++ compiler on `PATH` is asked. Without a working one, return False.
    """
    compiler = shutil.which("c++") or shutil.which("g++") or shutil.which("clang++")
    if compiler is None:
        return False
    return not _compiles_namespace(compiler, name) and _compiles_namespace(compiler, "flowmorph_unused_name")


def _compiles_namespace(compiler: str, name: str) -> bool:
    includes = "".join(f"#include <{header}>\n" for header in _C_HEADERS.split())
    source = f"{includes}#ifdef {name}\n#error\n#endif\nnamespace {name} {{}}\n"
    command = [compiler, "-std=gnu++17", "-fsyntax-only", "-Werror", "-xc++", "-"]
    return subprocess.run(command, input=source.encode(), capture_output=True, check=False).returncode == 0

"""Import a second copy of a kernel's module, compiled for another target than the CPU."""

from __future__ import annotations

import builtins
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

_SIMD_PREFIX = f"{__package__}."


@cache
def load_for_target(name: str, target: str) -> ModuleType:
    """Return a copy of a module, whose imports from this package also resolve to copies for `target`.

    A module `<target>_<module>.py` in this package replaces `<module>.py`, as `cuda_target.py` replaces `target.py`.

    Args:
        name: the module's full name.
        target: the target's name, such as "cuda".
    """
    if name.startswith(_SIMD_PREFIX):
        replacement = f"{_SIMD_PREFIX}{target}_{name.removeprefix(_SIMD_PREFIX)}"
        if replacement in sys.modules or find_spec(replacement):
            return import_module(replacement)

    def redirect_import(imported_name: str, *arguments: Any, **options: Any) -> ModuleType:
        if imported_name.startswith(_SIMD_PREFIX):
            return load_for_target(imported_name, target)
        return __import__(imported_name, *arguments, **options)

    spec: Any = spec_from_file_location(f"{name}_for_{target}", find_spec(name).origin)  # type: ignore[union-attr]
    module = sys.modules[spec.name] = module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": redirect_import}
    spec.loader.exec_module(module)
    return module

"""Access to jetnet's resource files and data set classes without importing the package.

jetnet's public API does not suffice, because `import jetnet` imports `wasserstein`, which fails with NumPy 2. This
module therefore depends on the layout of the installed package: `datasets/` and `evaluation/fpnd_resources/`.
"""

from __future__ import annotations

import sys
from importlib import util
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from flowmorph.errors import FlowmorphError, make_version_error

MISSING_EXTRA_MESSAGE = "needs the extra `jets`: pip install '.[jets]'."


def get_fpnd_directory() -> Path:
    """Return the directory with ParticleNet's weights and the statistics of its activations on JetNet.

    Raises:
        FlowmorphError: if jetnet is not installed.
    """
    package_directory = Path(str(_find_package("FPND").origin)).parent
    return package_directory / "evaluation" / "fpnd_resources" / "jetnet" / "30_particles"


def import_datasets() -> ModuleType:
    """Import `jetnet.datasets` as a top-level module, which works because it imports nothing else from jetnet.

    Raises:
        FlowmorphError: if jetnet is not installed, or has no such subpackage.
    """
    subpackage = PathFinder.find_spec("datasets", _find_package("downloading JetNet").submodule_search_locations)
    spec = util.spec_from_file_location("flowmorph_jetnet_datasets", subpackage.origin if subpackage else None)
    if spec is None or spec.loader is None:
        raise make_version_error("jetnet", "it has no subpackage `datasets`")
    if spec.name not in sys.modules:
        sys.modules[spec.name] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


def _find_package(purpose: str) -> ModuleSpec:
    """Locate jetnet. `purpose` is the subject of the error message if it is not installed."""
    spec = util.find_spec("jetnet")
    if spec is None:
        raise FlowmorphError(f"{purpose} {MISSING_EXTRA_MESSAGE}")
    return spec

"""The declared dependencies, against a site's environment, the source's imports and the installed packages."""

import ast
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.paths import REPOSITORY

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
EXTRAS = PROJECT["project"]["optional-dependencies"]
CORE_REQUIREMENTS = [Requirement(text) for text in PROJECT["project"]["dependencies"]]
ALL_REQUIREMENTS = CORE_REQUIREMENTS + [Requirement(text) for extra in EXTRAS.values() for text in extra]
# The versions that a computing site had installed at the end of 2025.
SITE_VERSIONS = {
    "awkward": "2.8.11",
    "coffea": "2025.12.0",
    "distributed": "2025.3.0",
    "hist": "2.9.0",
    "llvmlite": "0.44.0",
    "mplhep": "1.0.0",
    "numba": "0.61.2",
    "numpy": "2.2.6",
    "uproot": "5.6.9",
    "xgboost": "3.1.3",
}


def test_requirements_accept_site_versions():
    requirements = [*CORE_REQUIREMENTS, *map(Requirement, EXTRAS["dask"])]
    specifiers = {requirement.name: requirement.specifier for requirement in requirements}
    assert [name for name, version in SITE_VERSIONS.items() if version not in specifiers[name]] == []


def test_requirements_have_only_lower_bounds():
    """.ci/lowest installs each lower bound."""
    for requirement in ALL_REQUIREMENTS:
        assert [specifier.operator for specifier in requirement.specifier] == [">="], requirement


def test_requirements_exclude_xgboost_variants():
    """A distribution such as xgboost-cpu would overwrite the files of a site's xgboost."""
    assert [requirement.name for requirement in ALL_REQUIREMENTS if "xgboost" in requirement.name] == ["xgboost"]


def list_module_level_imports(path):
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_requirements_cover_imported_libraries():
    imported = set()
    for path in (REPOSITORY / "src").rglob("*.py"):
        imported.update(list_module_level_imports(path))
    libraries = imported - sys.stdlib_module_names - {"flowmorph"}
    assert {"numpy", "uproot", "yaml"} <= libraries

    declared = {canonicalize_name(requirement.name) for requirement in ALL_REQUIREMENTS}
    distributions = metadata.packages_distributions()
    undeclared = [
        library
        for library in sorted(libraries)
        if declared.isdisjoint(map(canonicalize_name, distributions.get(library, [library])))
    ]
    assert undeclared == []


@pytest.mark.parametrize(("extra", "compiler"), [("cuda", "nvvm"), ("cuda12", "nvcc")])  # CUDA 12 has it in nvcc
def test_cuda_extra_installs_libnvvm(extra, compiler):
    try:
        requirements = [Requirement(text) for text in metadata.requires("numba-cuda")]
    except metadata.PackageNotFoundError:
        pytest.skip("numba-cuda is not installed")
    (numba_extra,) = Requirement(*EXTRAS[extra]).extras
    assert any(
        compiler in requirement.extras and requirement.marker.evaluate({"extra": numba_extra})
        for requirement in requirements
    )


def test_dependency_group_has_cuda_version_of_extra():
    (requirement,) = (Requirement(text) for text in PROJECT["dependency-groups"]["test"] if "numba-cuda" in text)
    assert requirement.extras == Requirement(*EXTRAS["cuda"]).extras

"""Make simulation look like data, and generate jets, with spline flows."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowmorph.correction.apply.corrector import FlowCorrector
    from flowmorph.correction.apply.header_export import export
    from flowmorph.correction.apply.summary import Summary
    from flowmorph.correction.batch.friends import attach_friend
    from flowmorph.correction.batch.manifest import FilesFailed, Manifest
    from flowmorph.correction.batch.pipeline import apply
    from flowmorph.correction.config import Config
    from flowmorph.correction.model.correction import Categories, Correction
    from flowmorph.correction.train.pipeline import train
    from flowmorph.correction.validation.report import Report, validate
    from flowmorph.describe import inspect
    from flowmorph.errors import (
        ConfigError,
        DeviceError,
        FlowmorphError,
        InputFileError,
        MissingColumnError,
        ModelFileError,
        SampleTypeError,
        StorageError,
    )
    from flowmorph.jets.data.reader import read_jets
    from flowmorph.jets.data.sample import Jets
    from flowmorph.jets.generate.generator import JetGenerator
    from flowmorph.jets.model.model import JetModel
    from flowmorph.jets.score.results import JetScores
    from flowmorph.jets.score.scoring import score_jets
    from flowmorph.jets.train.pipeline import train_jets
    from flowmorph.report.histograms import replica_error
    from flowmorph.report.templates import nuisance_templates

__all__ = [
    "Categories",
    "Config",
    "ConfigError",
    "Correction",
    "DeviceError",
    "FilesFailed",
    "FlowCorrector",
    "FlowmorphError",
    "InputFileError",
    "JetGenerator",
    "JetModel",
    "JetScores",
    "Jets",
    "Manifest",
    "MissingColumnError",
    "ModelFileError",
    "Report",
    "SampleTypeError",
    "StorageError",
    "Summary",
    "apply",
    "attach_friend",
    "export",
    "inspect",
    "nuisance_templates",
    "read_jets",
    "replica_error",
    "score_jets",
    "train",
    "train_jets",
    "validate",
]

# Names are imported on first access, so that `--help` starts quickly and correcting never imports torch.
_MODULE_BY_NAME = {
    "Categories": "correction.model.correction",
    "Config": "correction.config",
    "Correction": "correction.model.correction",
    "FilesFailed": "correction.batch.manifest",
    "FlowCorrector": "correction.apply.corrector",
    "ConfigError": "errors",
    "DeviceError": "errors",
    "FlowmorphError": "errors",
    "InputFileError": "errors",
    "MissingColumnError": "errors",
    "ModelFileError": "errors",
    "SampleTypeError": "errors",
    "StorageError": "errors",
    "JetGenerator": "jets.generate.generator",
    "JetModel": "jets.model.model",
    "JetScores": "jets.score.results",
    "Jets": "jets.data.sample",
    "Manifest": "correction.batch.manifest",
    "Report": "correction.validation.report",
    "Summary": "correction.apply.summary",
    "apply": "correction.batch.pipeline",
    "attach_friend": "correction.batch.friends",
    "export": "correction.apply.header_export",
    "inspect": "describe",
    "nuisance_templates": "report.templates",
    "read_jets": "jets.data.reader",
    "replica_error": "report.histograms",
    "score_jets": "jets.score.scoring",
    "train": "correction.train.pipeline",
    "train_jets": "jets.train.pipeline",
    "validate": "correction.validation.report",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""Describe a correction or a jet model as text."""

from __future__ import annotations

from flowmorph.aliases import StrPath
from flowmorph.correction.model.correction import Categories, Correction
from flowmorph.correction.model.formatting import format_correction
from flowmorph.jets.model.model import JetModel, locate_model_file
from flowmorph.modelfile.file import has_task


def inspect(model: Correction | Categories | JetModel | StrPath) -> str:
    """Describe a model's inputs, their ranges and constraints, its architecture and its training.

    Args:
        model: A model, the path of a model file, or the name of a bundled jet model.

    Returns:
        The text that `flowmorph inspect` prints.

    Raises:
        ModelFileError: If the file is missing, damaged, or from a newer release.
    """
    if not isinstance(model, Correction | Categories | JetModel):
        path = locate_model_file(model)
        model = JetModel.from_file(path) if has_task(path, JetModel.TASK) else Correction.from_file(path)
    lines = _format_categories(model) if isinstance(model, Categories) else _format_model(model)
    return "\n".join(map(_escape_control_characters, lines))


def _escape_control_characters(line: str) -> str:
    """Prevent text in an untrusted model file from sending escape sequences to the terminal."""
    return line if line.isprintable() else repr(line)[1:-1]


def _format_categories(model: Categories) -> list[str]:
    lines = [f"correction in categories, model format {model.format}, digest {model.digest}"]
    for category in model.header.categories:
        _title, *details = _format_model(model[category.name])
        lines.append(f"category {category.name}: {category.cut}")
        lines += [f"  {line}" for line in details]
    return lines


def _format_model(model: Correction | JetModel) -> list[str]:
    lines = _format_jet_model(model) if isinstance(model, JetModel) else format_correction(model)
    lines.append("provenance:")
    for key, value in model.header.provenance.items():
        lines += [f"  {line}" for line in _format_provenance_entry(key, value)]
    return lines


def _format_jet_model(model: JetModel) -> list[str]:
    header = model.header
    lines = [
        f"jets, model format {model.format}, digest {model.digest}",
        f"variant: {header.variant}, up to {header.particles} particles",
        f"relative constituent mass: {header.mass_range[0]:.4g} to {header.mass_range[1]:.4g}",
    ]
    if header.pt_range:
        lines.append(f"jet pT: {header.pt_range[0]:g} to {header.pt_range[1]:g}")
    else:
        lines.append("jet pT: unknown")
    if header.eta_range:
        lines.append(f"jet eta: {header.eta_range[0]:g} to {header.eta_range[1]:g}")
    if header.labels:
        lines.append(f"labels: {', '.join(header.labels)}")
    if header.types:
        lines.append(f"particle types: {', '.join(map(str, header.types))}")
    architecture = f"{header.blocks} blocks x {header.hidden} units"
    if header.couplings:
        architecture = f"{header.couplings} coupling layers of {architecture}"
    weight_count = sum(model.arrays[name].size for name in header.weight_shapes)
    lines.append(f"flow: {architecture}, {header.bins} spline bins, {weight_count:,} weights")
    return lines


def _format_provenance_entry(key: str, value: object) -> list[str]:
    """Return one line for each item of a collection of dictionaries, and a single line for any other value."""
    if isinstance(value, dict) and value and all(isinstance(item, dict) for item in value.values()):
        return [f"{name}: {_summarise_value(item)}" for name, item in value.items()]
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return [f"{key}[{index}]: {_summarise_value(item)}" for index, item in enumerate(value)]
    return [f"{key.replace('_', ' ')}: {_summarise_value(value)}"]


def _summarise_value(value: object) -> str:
    """Format a JSON value on one line. Omit empty items, and show only the ends of a list of four or more numbers."""
    match value:
        case dict():
            items = []
            for name, item in value.items():
                text = _summarise_value(item)
                if item not in (None, 0) and text.strip("[]"):
                    items.append(f"{name.replace('_', ' ')} {text}")
            return ", ".join(items)
        case [int() | float() as first, _, _, *_, last]:
            return f"{_summarise_value(first)} ... {_summarise_value(last)}"
        case list():
            return f"[{', '.join(map(_summarise_value, value))}]"
        case float():
            return f"{value:.6g}"
    return str(value)

"""Format a correction and its constraints as text, for `flowmorph inspect` and the validation report."""

from __future__ import annotations

from collections.abc import Iterator

from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.header import Header
from flowmorph.correction.model.schema import Coordinate, Feature, Range, Region, Rule, Sum, Term
from flowmorph.correction.model.support import CoordinateSupport

IDENTITY_MESSAGE = (
    "the samples agree within their statistical uncertainty, so this model is the identity: it changes nothing"
)


def format_correction(model: Correction) -> list[str]:
    """Describe a correction's selection, inputs, constraints and architecture.

    Args:
        model: The correction.

    Returns:
        The lines of text. The first has the format version and the digest.
    """
    header = model.header
    name_width = max(map(len, header.inputs))
    lines = [f"correction, model format {model.format}, digest {model.digest}"]
    if header.is_identity:
        lines.append(IDENTITY_MESSAGE)
    lines += _format_selection(header)

    lines.append("features:")
    # The support of any other kind of coordinate is not an interval of the feature: it depends on the object.
    value_coordinates = {coordinate.name for coordinate in header.coordinates if coordinate.kind == "value"}
    for feature in header.features:
        lines.append(f"  {feature.name:<{name_width}}  {_format_feature_type(feature)}")
        details = list(format_constraints(header, feature))
        if feature.name in value_coordinates:
            details.append(f"support: {_format_support(model.support[feature.name])}")
        lines += [f"  {'':<{name_width}}    {detail}" for detail in details]

    lines.append("conditions:" if header.conditions else "conditions: none")
    for condition in header.conditions:
        low, high = condition.range
        lines.append(f"  {condition.name:<{name_width}}  training range {low:g} to {high:g}")
    if header.regions:
        lines.append("regions:")
        lines += [f"  {format_region(region)}" for region in header.regions]
    if header.trends:
        lines.append(f"trends in: {', '.join(trend.column for trend in header.trends)}")

    lines.append(f"autoregressive order: {', '.join(coordinate.name for coordinate in header.coordinates)}")
    lines.append(
        f"flow: 2 hidden layers of {header.hidden} units per coordinate, {header.bins} spline bins, seed {header.seed}"
    )
    lines.append(f"bootstrap replicas: {len(header.replicas)}")
    return lines


def _format_selection(header: Header) -> Iterator[str]:
    """Yield the lines on which objects the model corrects, and from which branches."""
    if header.collection and isinstance(header.collection, tuple):
        yield f"collection: {', '.join(header.collection)}"
    else:
        yield f"collection: {header.collection or 'none (flat ntuple)'}"
    for sample, name_maps in (("simulation", header.simulation_names), ("data", header.data_names)):
        for name_map in name_maps:
            if name_map:
                pairs = ", ".join(f"{name} = {branch}" for name, branch in name_map.items())
                yield f"name map of the training {sample}: {pairs}"
    if header.apply_to:
        yield f"applies to: {header.apply_to}"
    if header.within:
        yield f"within: {header.within}"
    if header.id:
        yield f"id: {', '.join(header.id)}"


def _format_feature_type(feature: Feature) -> str:
    if feature.step == 1:
        text = "integer"
    elif feature.step:
        text = f"multiples of {feature.step:g}"
    else:
        text = "real"
    low, high = ("none" if bound is None else f"{bound:g}" for bound in feature.bounds)
    text += f", bounds [{low}, {high}]"
    if feature.masses:
        text += ", point masses at " + ", ".join(f"{point_mass:g}" for point_mass in feature.masses)
    return text


def _format_support(support: CoordinateSupport) -> str:
    items = [f"{point_mass:g}" for point_mass in support.point_masses]
    if support.continuum is not None:
        low, high = (round(limit, 30) + 0.0 for limit in support.continuum)  # an open end at 0 prints as 0
        edges = [low, *(edge for gap in support.gaps for edge in gap), high]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            items.append(f"{start:g}" if start == stop else f"{start:.4g} to {stop:.4g}")
    return ", ".join(items)


def format_constraints(header: Header, feature: Feature) -> Iterator[str]:
    """Describe the constraints between a feature and other columns.

    Args:
        header: The model's header.
        feature: One of its features.

    Yields:
        One phrase for each constraint, to follow the feature's name. Only that of a rule contains " where ".
    """
    for limit in feature.at_least:
        if limit.terms:
            yield f"at least {format_sum(limit)}"
    for limit in feature.at_most:
        if limit.terms:
            yield f"at most {format_sum(limit)}"
    if feature.equals:
        yield f"equals {format_sum(feature.equals)}"
    for coordinate in header.coordinates:
        if coordinate.feature != feature.name:
            continue
        regressors = dict.fromkeys(term.column for term in (*coordinate.centre.terms, *coordinate.scale))
        if coordinate.kind == "mode":
            yield "has modes, separated at " + ", ".join(f"{gap:g}" for gap in coordinate.gaps)
        elif coordinate.kind == "share":
            yield f"is a fraction of {format_sum(coordinate.centre)}"
        elif regressors:
            yield "is standardised, conditional on " + ", ".join(regressors)
        for rule in coordinate.rules:
            yield _format_rule(coordinate, rule)


def _format_rule(coordinate: Coordinate, rule: Rule) -> str:
    component = _format_component(coordinate, rule.category)
    ranges = " or ".join(map(format_range, rule.never))
    if rule.always:
        return f"is {component} except where {ranges}"
    return f"is never {component} where {ranges}"


def _format_component(coordinate: Coordinate, component_index: int) -> str:
    if component_index == 0:
        return "in its continuum"
    point_mass = coordinate.masses[component_index - 1]
    for sentinel, sentinel_point_mass in coordinate.codes:
        if sentinel_point_mass == point_mass:
            return f"{sentinel:g}"
    match coordinate.kind:
        case "value":
            return f"{point_mass:g}"
        case "mode":
            return f"in mode {point_mass:g}"
        case "fixed":
            return "equal to that sum"
    return f"at the point mass {point_mass:g} of its {coordinate.kind!r} coordinate"


def format_sum(total: Sum) -> str:
    """Format a sum as an expression.

    Args:
        total: The sum.

    Returns:
        Text such as "1 + chg - 0.15 * rho".
    """
    summands = []
    if total.constant != 0 or not total.terms:
        summands.append(f"{total.constant:g}")
    for term in total.terms:
        function = _format_term_function(term)
        if term.factor == 1:
            summands.append(function)
        elif term.factor == -1:
            summands.append(f"-{function}")
        else:
            summands.append(f"{term.factor:g} * {function}")
    return " + ".join(summands).replace("+ -", "- ")


def _format_term_function(term: Term) -> str:
    """Format a term without its factor. Knots on a hyperbola are shown as "constant / column"."""
    if not term.x:
        return term.column
    products = [x * y for x, y in zip(term.x, term.y, strict=True)]
    if len(products) > 2 and max(products) - min(products) < 1e-5 * abs(products[0]):
        return f"{products[0]:.3g} / {term.column}"
    return f"a function of {term.column}"


def format_region(region: Region) -> str:
    """Format a region as text such as "1.44 < |eta| <= 1.56 and pt > 30"."""
    return " and ".join(map(format_range, region))


def format_range(interval: Range) -> str:
    """Format a range as text such as "1.44 < |eta| <= 1.56"."""
    name = f"|{interval.column}|" if interval.absolute else interval.column
    if interval.low is None and interval.high is None:
        return f"any {name}"
    if interval.high is None:
        return f"{name} > {interval.low:.5g}"
    if interval.low is None:
        return f"{name} <= {interval.high:.5g}"
    return f"{interval.low:.5g} < {name} <= {interval.high:.5g}"

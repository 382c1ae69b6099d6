"""coffea processors. They are picklable, so any executor can send them to its workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np
from coffea.processor import ProcessorABC

from flowmorph.aliases import StrPath
from flowmorph.correction.apply.corrector import FlowCorrector
from flowmorph.correction.apply.dispatch import Results, run_binding
from flowmorph.correction.apply.model_spec import ModelSpec, make_column_views
from flowmorph.correction.apply.summary import Summary
from flowmorph.correction.model.reweighting import compute_stored_factors
from flowmorph.correction.validation.binning import fill_data, fill_simulation, make_empty_comparisons
from flowmorph.errors import ConfigError, format_suggestions
from flowmorph.io.chunk_files import write_chunk
from flowmorph.io.columns import ColumnPath, Columns
from flowmorph.io.expression import Expression, join_cuts
from flowmorph.io.flat import FlatColumns
from flowmorph.io.names import Formula, ValueTable
from flowmorph.io.nanoevents import get_dataset_name
from flowmorph.jets.generate.processor import GeneratedJets

__all__ = ["CorrectionHistograms", "GeneratedJets", "TrainingNtuples"]


class CorrectionHistograms(ProcessorABC):  # type: ignore[misc]
    """Fill the validation report's histograms of each feature and condition over a whole fileset.

    The output is `{"histograms": {input: Comparison}, "summary": Summary}`, and `flowmorph.plot` draws the histograms.
    With several categories, model files or collections, "histograms" has one such dict for each. Its key joins the
    names of the collection and the model file, if there are several, and the name of the category.

    Expressions use the model's names, which are resolved through the corrector's `name_map`.

    Args:
        corrector: the corrector to apply.
        weight: an expression for the weight of simulation.
        data_weight: an expression for the weight of real data.
        cut: an expression that selects objects. Defaults to the training's selection.
        reweight: reweight simulation to the training data's distribution of the conditions, as the report does.
        axes: a `hist` axis by input name, for the inputs that need other bins than the report's.

    Raises:
        ConfigError: if a key of `axes` is not an input of the model.
        FlowmorphError: if an expression is invalid.
    """

    def __init__(
        self,
        corrector: FlowCorrector,
        *,
        weight: str = "1",
        data_weight: str = "1",
        cut: str | None = None,
        reweight: bool = True,
        axes: Mapping[str, Any] | None = None,
    ) -> None:
        self.corrector = corrector
        self.cut = cut
        self.reweight = reweight
        self.axes = dict(axes or {})
        input_names = {name for spec in corrector.specs for name in spec.model.header.inputs}
        for name in self.axes:
            if name not in input_names:
                raise ConfigError(f"axes: the model has no input {name!r}.{format_suggestions(name, input_names)}")
        self.weight = Expression(weight)
        self.data_weight = Expression(data_weight)
        if cut:
            Expression(cut)  # raises for invalid syntax now, instead of on a worker

    def process(self, events: ak.Array) -> dict[str, Any]:
        """Correct one chunk of events, and return its histograms and its summary."""
        corrector = self.corrector
        summary = Summary()
        histograms = {}
        for binding in corrector.bind(events):
            results, counts = run_binding(binding, Columns(events).__getitem__, corrector.device, corrector.threads)
            summary.record(get_dataset_name(events), counts)
            sample_type = binding.sample_type
            shares_fields = len(binding.members) > 1
            for member in binding.members:
                spec = member.spec
                axes = {name: axis for name, axis in self.axes.items() if name in spec.model.header.inputs}
                comparisons = make_empty_comparisons(spec.model, spec.variants, axes)
                histograms[self._format_label(spec)] = comparisons
                if counts.real_data:
                    self._fill_histograms(comparisons, spec, events, sample_type.data_cut, None, shares_fields)
                if counts.total > counts.real_data:
                    self._fill_histograms(comparisons, spec, events, sample_type.simulation_cut, results, shares_fields)
        if len(corrector.specs) == 1:
            return {"histograms": histograms.popitem()[1], "summary": summary}
        return {"histograms": histograms, "summary": summary}

    def _format_label(self, spec: ModelSpec) -> str:
        """Return the key of one model's histograms in the output."""
        names = []
        if isinstance(self.corrector.collection, tuple):
            names.append(str(spec.collection))
        if len(self.corrector.models) > 1:
            names.append(Path(spec.origin).stem)
        if spec.category is not None:
            names.append(str(spec.category_name))
        return " ".join(names)

    def _fill_histograms(
        self,
        comparisons: Any,
        spec: ModelSpec,
        events: ak.Array,
        sample_cut: Formula,
        results: Results | None,
        shares_fields: bool,
    ) -> None:
        """Fill one model's histograms with the objects of one sample type.

        Args:
            comparisons: the histograms to fill, by input name.
            spec: the model and its options.
            events: the uncorrected events.
            sample_cut: selects the objects of the sample type.
            results: the corrected values, or None for real data.
            shares_fields: whether other models correct the same fields. Then only this model's objects are filled.
        """
        header = spec.model.header
        resolver = spec.list_resolvers(make_column_views(events))[0]
        cuts = [join_cuts(self.cut, spec.category) if self.cut else join_cuts(header.cut, header.within)]
        # The model's selection may use truth labels, which real data lacks.
        if shares_fields and spec.cut and (results or all(map(resolver.has, spec.cut.names))):
            cuts.append(spec.cut.text)
        cut = resolver.resolve_expression(Expression(join_cuts(*cuts) or "1"))
        weight = resolver.resolve_expression(self.weight if results else self.data_weight)
        input_sources = {name: resolver.require(name) for name in header.inputs}
        feature_sources = [input_sources[name] for name in header.feature_names]
        all_sources = [*input_sources.items(), ("", cut), ("", sample_cut), ("", weight)]

        def read_variant(suffix: str | None) -> ValueTable:
            """Return the values in the model's units, with the features of one variant, or uncorrected for None."""

            def read_column(path: ColumnPath) -> Any:
                if results and suffix and (path, suffix) in results:
                    return results[path, suffix]
                return resolver.columns[path]

            return ValueTable(read_column, all_sources, feature_sources)

        uncorrected = read_variant(None)
        inputs = {name: uncorrected[source] for name, source in input_sources.items()}
        is_selected = uncorrected.evaluate_cut(cut) & uncorrected.evaluate_cut(sample_cut)
        is_selected &= np.isfinite(FlatColumns(inputs, header.feature_names).to_matrix(header.inputs)).all(axis=0)
        selected_inputs = {name: column[is_selected] for name, column in inputs.items()}
        weights = uncorrected[weight][is_selected].astype(np.float64)
        if not results:
            fill_data(comparisons, selected_inputs, weights)
            return

        variants = {}
        for suffix in spec.variants:
            corrected = read_variant(suffix)
            variants[suffix] = {name: corrected[input_sources[name]][is_selected] for name in header.feature_names}
        conditions = FlatColumns(selected_inputs, header.feature_names).to_matrix(header.condition_names)
        reweighting_factors = compute_stored_factors(spec.model, conditions) if self.reweight else 1
        fill_simulation(comparisons, selected_inputs, variants, weights, weights * reweighting_factors)

    def postprocess(self, accumulator: Any) -> Any:
        """Return the accumulated output unchanged."""
        return accumulator


class TrainingNtuples(ProcessorABC):  # type: ignore[misc]
    """Write selected objects to flat ntuples for training, `<folder>/<dataset>/<chunk>.root`.

    The output is `{dataset: row count}`. A chunk that is processed again replaces its file. A different chunk size
    gives different file names, so use a separate directory for each run.

    Args:
        select: a function from events to `{branch name: array}`. Event-level arrays are repeated for each object of
            the first array.
        folder: the output directory.
    """

    def __init__(self, select: Callable[[ak.Array], Mapping[str, ak.Array]], folder: StrPath) -> None:
        self.select = select
        self.folder = Path(folder).absolute()

    def process(self, events: ak.Array) -> dict[str, int]:
        """Write the selected objects of one chunk, and return their number by dataset."""
        metadata = events.metadata
        selected = self.select(events)
        flat = FlatColumns(selected, list(selected)[:1])
        if flat.rows:
            write_chunk(self.folder, metadata, flat.columns)
        return {metadata["dataset"]: flat.rows}

    def postprocess(self, accumulator: Any) -> Any:
        """Return the accumulated output unchanged."""
        return accumulator

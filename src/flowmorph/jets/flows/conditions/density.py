"""The condition sampler "density": an autoregressive model of the jet-level variables.

Each of SAMPLED_VARIABLES is mapped to its score, BASE_SCALE logit(F), where F is its marginal CDF within its class.
A small network and a spline (`spline_density.py`) model the score, conditional on the variables that are available.
An untrained network therefore reproduces the marginal distribution, including peaks, edges, point masses and integer
values. The mass is tabulated in absolute units, so that a resonance peak does not move with the jet's pT.

A mapping `variables` has float32 arrays of shape (n_jets,), under the field names of `JetValues` and "mass_ratio".
`labels` has each jet's class index.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache

import numpy as np

from flowmorph.aliases import Array
from flowmorph.compiler.simd.program import Program, pack_dense_weights
from flowmorph.engines.cpu import CpuEngine
from flowmorph.jets.flows.conditions import kernel
from flowmorph.jets.model.header import (
    DENSITY_HIDDEN_SIZE,
    DENSITY_INPUT_COUNT,
    DENSITY_QUANTILE_COUNT,
    SAMPLED_VARIABLES,
    JetHeader,
)
from flowmorph.jets.model.model import JetModel
from flowmorph.modelfile.constants import BASE_SCALE

SCORE_GRID = np.linspace(-6.0, 6.0, DENSITY_QUANTILE_COUNT)  # the scores of a table's quantiles
INPUT_LIMIT = 6.0  # standard deviations
# The networks' inputs in their stored order, and the variables that each is computed from.
INPUT_DEPENDENCIES = {
    "log_pt": {"pt"},
    "eta": {"eta"},
    "absolute_eta": {"eta"},
    "log_count": {"count"},
    "is_full": {"count"},
    "log_mass": {"mass"},
    "mass_score": {"mass", "pt"},
    "log_jet_mass": {"jet_mass"},
    "jet_mass_score": {"jet_mass"},
    "pt_fraction_score": {"kept"},
}


def iterate_sampling_order(provided_names: Collection[str]) -> Iterator[tuple[str, frozenset[str]]]:
    """Yield the variables to sample, in order.

    Args:
        provided_names: The variables that the request fixes.

    Yields:
        A variable's name, and the names of all variables that are available when it is sampled.
    """
    if "jet_mass" in provided_names:  # the constituents' mass then follows from the ratio
        order = ["pt", "eta", "count", "mass_ratio", "kept"]
    else:
        order = ["pt", "eta", "count", "mass", "kept", "mass_ratio"]
    available_names = set(provided_names)
    for name in order:
        if name not in available_names:
            yield name, frozenset(available_names)
        available_names.add(name)
        if name == "mass_ratio":
            available_names.add("mass")


def compute_table_value(name: str, variables: Mapping[str, Array]) -> Array:
    """Return the variable `name` as its quantile table stores it: the mass is absolute, and all but eta are logs."""
    if name == "eta":
        return variables[name]
    value = variables[name] * variables["pt"] if name == "mass" else variables[name]
    return np.asarray(np.log(value + 1e-30))


def compute_score(probability: Array) -> Array:
    """Return BASE_SCALE logit(probability), which is infinite at 0 and 1."""
    with np.errstate(divide="ignore"):
        return np.asarray(BASE_SCALE * (np.log(probability) - np.log1p(-probability)))


class DensityTables:
    """The marginal distributions, which convert between variables and scores, and the networks' input encoding.

    Args:
        header: The model's header.
        arrays: Contains "counts", "density.quantiles" and, for `build_inputs`, "density.moments".

    Attributes:
        quantiles: For each variable but "count", the quantiles at SCORE_GRID, of shape (n_classes, n_quantiles).
        count_cdf: The CDF of the multiplicity from 0 on, of shape (n_classes, n_slots + 1).
    """

    def __init__(self, header: JetHeader, arrays: Mapping[str, Array]) -> None:
        self._header = header
        self._arrays = arrays
        self.quantiles = dict(zip(SAMPLED_VARIABLES[:-1], arrays["density.quantiles"].astype(np.float64), strict=True))
        cumulative_counts = np.cumsum(arrays["counts"], axis=1, dtype=np.float64)
        self.count_cdf = np.pad(cumulative_counts / cumulative_counts[:, -1:], ((0, 0), (1, 0)))

    def decode_scores(self, name: str, scores: Array, labels: Array) -> Array:
        """Return the multiplicity if `name` is "count", and otherwise the `compute_table_value`, at `scores`."""
        if name == "count":
            probability = (1 / (1 + np.exp(-scores.astype(np.float64) / BASE_SCALE))).clip(1e-12, 1 - 1e-12)
            # Adding the class index to each CDF makes the flattened table sorted, so that one search serves all.
            offset_cdfs = self.count_cdf + np.arange(len(self.count_cdf))[:, None]
            flat_indices = np.searchsorted(offset_cdfs.ravel(), labels + probability)
            return np.asarray(flat_indices - labels * offset_cdfs.shape[1])
        grid_position = (scores.clip(SCORE_GRID[0], SCORE_GRID[-1]) - SCORE_GRID[0]) / (SCORE_GRID[1] - SCORE_GRID[0])
        interval = np.minimum(grid_position.astype(int), DENSITY_QUANTILE_COUNT - 2)
        low = self.quantiles[name][labels, interval]
        high = self.quantiles[name][labels, interval + 1]
        return np.asarray(low + (grid_position - interval) * (high - low))

    def encode_values(self, name: str, table_values: Array, labels: Array) -> Array:
        """Return the scores of `table_values`. This inverts `decode_scores` for all variables but "count"."""
        scores = np.empty(len(table_values))
        for label, quantiles in enumerate(self.quantiles[name]):
            is_in_class = labels == label
            scores[is_in_class] = np.interp(table_values[is_in_class], quantiles, SCORE_GRID)
        return scores

    def compute_raw_input(self, input_name: str, variables: Mapping[str, Array], labels: Array) -> Array:
        """Return an input of INPUT_DEPENDENCIES before standardization, as float32 of shape (n_jets,)."""
        header = self._header
        formulas: dict[str, Callable[[], Array]] = {
            "log_pt": lambda: np.log(variables["pt"]),
            "eta": lambda: variables["eta"],
            "absolute_eta": lambda: np.abs(variables["eta"]),
            "log_count": lambda: np.log(variables["count"]),
            "is_full": lambda: variables["count"] == header.particles,
            "log_mass": lambda: np.log(variables["mass"] + 1e-3 * header.radius),
            "mass_score": lambda: self.encode_values("mass", compute_table_value("mass", variables), labels),
            "log_jet_mass": lambda: np.log(variables["jet_mass"] + 1e-3 * header.radius * header.pt_unit),
            "jet_mass_score": lambda: self.encode_values("mass", compute_table_value("jet_mass", variables), labels),
            "pt_fraction_score": lambda: self.encode_values("kept", compute_table_value("kept", variables), labels),
        }
        return np.asarray(formulas[input_name](), np.float32)

    def build_inputs(self, variables: Mapping[str, Array], labels: Array, inputs: Array | None = None) -> Array:
        """Encode the available variables as the networks' inputs.

        Args:
            variables: The available variables.
            labels: The class indices.
            inputs: The result for a subset of `variables`, to be completed in place.

        Returns:
            A float32 array of shape (DENSITY_INPUT_COUNT + n_classes, n_jets): each standardized input, or 0 if it is
            unavailable; then a flag for each that is 1 if it is available; then the one-hot class.
        """
        if inputs is None:
            one_hot_labels = labels == np.arange(self._header.classes)[:, None]
            inputs = np.concatenate([np.zeros((DENSITY_INPUT_COUNT, len(labels))), one_hot_labels], dtype=np.float32)
        means, stds = self._arrays["density.moments"]
        for index, (input_name, required_names) in enumerate(INPUT_DEPENDENCIES.items()):
            flag_index = len(INPUT_DEPENDENCIES) + index
            if required_names <= variables.keys() and not inputs[flag_index].any():
                raw_input = self.compute_raw_input(input_name, variables, labels)
                inputs[index] = ((raw_input - means[index]) / stds[index]).clip(-INPUT_LIMIT, INPUT_LIMIT)
                inputs[flag_index] = 1
        return inputs


class DensitySampler:
    """Maps uniform noise to jet-level variables. Each jet's result is independent of the other jets in a call.

    Args:
        model: A model with the sampler "density".
    """

    NOISE_LINES = len(SAMPLED_VARIABLES)  # uniform random numbers per jet

    def __init__(self, model: JetModel) -> None:
        self._header = model.header
        self._tables = DensityTables(model.header, model.arrays)
        layers = [(model.arrays[f"density.weight{k}"], model.arrays[f"density.bias{k}"]) for k in (1, 2, 3)]
        channel_count = max(DENSITY_INPUT_COUNT + model.header.classes, DENSITY_HIDDEN_SIZE)
        self._engines = {}
        for index, name in enumerate(SAMPLED_VARIABLES):
            weights = np.concatenate([pack_dense_weights(weight[index], bias[index]) for weight, bias in layers])
            program = Program(kernel.__name__, kernel.Plan(weights), [channel_count, channel_count], 1)
            self._engines[name] = CpuEngine(program)

    def draw(self, provided_variables: Mapping[str, Array], labels: Array, noise: Array) -> dict[str, Array]:
        """Sample the variables that are not provided.

        Args:
            provided_variables: Any of "pt", "eta", "count", and "mass" or "jet_mass".
            labels: The class indices, of shape (n_jets,).
            noise: Uniform random numbers, of shape (len(SAMPLED_VARIABLES), n_jets).

        Returns:
            All of SAMPLED_VARIABLES and "jet_mass", each of shape (n_jets,).
        """
        variables = dict(provided_variables)
        labels = labels.astype(int)
        inputs = None
        for name, _ in iterate_sampling_order(provided_variables):
            if self._header.whole and name in ("kept", "mass_ratio"):
                value = np.ones(len(labels))
            else:
                inputs = self._tables.build_inputs(variables, labels, inputs)
                scores = self._engines[name](inputs, noise[SAMPLED_VARIABLES.index(name), None])[0]
                table_value = self._tables.decode_scores(name, np.nan_to_num(scores), labels)
                value = self._convert_table_value(name, table_value, variables)
            variables[name] = value.astype(np.float32)
            if name == "mass_ratio" and "mass" not in variables:
                jet_mass = np.where(variables["count"] > 1, variables["jet_mass"], 0)
                variables["mass"] = jet_mass / (variables["mass_ratio"] * variables["pt"])
        variables.setdefault("jet_mass", variables["mass"] * variables["pt"] * variables["mass_ratio"])
        return variables

    def _convert_table_value(self, name: str, table_value: Array, variables: Mapping[str, Array]) -> Array:
        """Invert `compute_table_value`, and enforce that a jet is massless if and only if it has one particle."""
        if name == "eta":
            return table_value
        if name == "count":
            mass = variables.get("mass", variables.get("jet_mass"))
            if mass is None:
                return table_value
            return np.where(mass > 0, np.maximum(table_value, min(2, self._header.particles)), 1)
        value: Array = np.exp(table_value)
        if name == "mass":
            return np.where(variables["count"] > 1, (value / variables["pt"]).clip(*self._header.mass_range), 0)
        return value


get_sampler = lru_cache(maxsize=8)(DensitySampler)

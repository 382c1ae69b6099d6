"""Toy samples with known truth, each difficult in a way that real ntuples are, and their evaluation.

A case's function maps (n, is_data, seed) to a dict of columns, named `c` below. Both samples have the same distribution
of conditions, so the evaluation needs no reweighting. `evaluate_case` defines the pass criteria.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

import numpy as np
import xgboost as xgb
from scipy.stats import rankdata

import flowmorph
from flowmorph.stats.two_sample import round_mantissa

TEST_ROWS = 400_000
AUC_ROWS = 40_000


@dataclass
class Case:
    """A sample and its checks. Each dict maps a name to a function of the columns, with one result per row."""

    draw: Callable
    features: list
    conditions: list
    rules: dict = field(default_factory=dict)  # true for a row that violates the rule
    statistics: dict = field(default_factory=dict)  # the mean over rows that are not NaN must match the data's
    classifier_inputs: dict = field(default_factory=dict)  # in addition to the features and conditions
    unchanged_features: tuple = ()  # features that need no correction
    rows: tuple = (20_000, 20_000)  # the training row counts of simulation and data
    config: dict = field(default_factory=dict)
    truth: Callable | None = None  # draws the test samples, if they differ from those of `draw`
    auc: float = 0.515  # the maximum after the correction


def make_case_decorator(registry):
    """Return a decorator factory that adds a case to the dict `registry`, under its function's name without `draw_`."""

    def register_case(features, conditions="pt eta", **fields):
        def register(draw):
            registry[draw.__name__.removeprefix("draw_")] = Case(draw, features.split(), conditions.split(), **fields)
            return draw

        return register

    return register_case


CASES = {}
register_case = make_case_decorator(CASES)


def draw_sample(draw, n, is_data, seed):
    """Return the columns of `draw` in float32, with unique event numbers."""
    columns = draw(n, is_data, seed)
    columns = {name: values.astype("f4") if values.dtype.kind == "f" else values for name, values in columns.items()}
    return columns | {"event": np.arange(n) + (2 * seed + is_data) * 10**7}


def make_training_arguments(case, seed):
    """Return the config and the samples, as keyword arguments of `flowmorph.train`."""
    mc, data = (draw_sample(case.draw, n, is_data, seed) for is_data, n in enumerate(case.rows))
    return {"config": {"features": case.features, "conditions": case.conditions, **case.config}, "mc": mc, "data": data}


def compute_case_auc(case, first, second):
    """Return the held-out AUC of boosted trees between two samples, with all inputs rounded to 10 mantissa bits."""

    def stack_inputs(columns):
        inputs = [columns[name] for name in case.features + case.conditions]
        inputs += [function(columns) for function in case.classifier_inputs.values()]
        return round_mantissa(np.stack([values[:AUC_ROWS] for values in inputs], 1))

    x, y = np.r_[stack_inputs(first), stack_inputs(second)], np.repeat([0, 1], AUC_ROWS)
    u = np.random.default_rng(0).random(len(y))
    training, validation, test = (xgb.DMatrix(x[mask], y[mask]) for mask in (u < 0.5, (u >= 0.5) & (u < 0.6), u >= 0.6))
    settings = {"objective": "binary:logistic", "max_depth": 6, "eta": 0.1}
    evaluations = [(validation, "validation")]
    trees = xgb.train(settings, training, 300, evals=evaluations, early_stopping_rounds=20, verbose_eval=False)
    ranks = rankdata(trees.predict(test, iteration_range=(0, trees.best_iteration + 1)))
    is_second = test.get_label() > 0
    return (ranks[is_second].mean() - (is_second.sum() + 1) / 2) / (~is_second).sum()


def compute_mean_and_error(statistic, columns, row_count):
    """Return the weighted mean of `statistic`, and its standard error for a sample of `row_count` rows."""
    values = statistic(columns).astype(float)
    is_defined = ~np.isnan(values)
    values = values[is_defined]
    weight = columns.get("w", np.ones(len(is_defined)))[is_defined].astype(float)
    mean = np.average(values, weights=weight)
    return mean, np.linalg.norm(weight * (values - mean)) / weight.sum() * np.sqrt(len(is_defined) / row_count)


def evaluate_case(case, correct):
    """Return a message for each failed criterion. `correct` is `FlowCorrector(model, variations=True).correct`.

    - A rule is violated by at most 5 rows per training sample size, in the variations too.
    - A statistic is within 3 statistical errors of the training samples, plus a tenth of its correction, of the truth.
    - Down and Up shift a statistic by about 0.5 and 1.5 times the correction, unless it is a rare tail or barely moves.
    - A feature that needs no correction moves by at most 0.05 sigma.
    - The AUC is at most `case.auc`.
    """
    mc, data = (draw_sample(case.truth or case.draw, TEST_ROWS, is_data, 100 + is_data) for is_data in (0, 1))
    weighted_data = draw_sample(case.draw, TEST_ROWS, 1, 102)
    corrected = correct(mc)
    variants = {}
    for suffix in ("", "_corrDown", "_corrUp"):
        variants[suffix or "_corr"] = mc | {name: corrected[name + suffix] for name in case.features}

    failures = []
    for (name, find_violations), (suffix, columns) in product(case.rules.items(), variants.items()):
        fraction = find_violations(columns).mean()
        if fraction > 5 / sum(case.rows):
            failures.append(f"{name}: {fraction:.3%} violate it in {suffix}")
    for name, statistic in case.statistics.items():
        before, mc_error = compute_mean_and_error(statistic, mc, case.rows[0])
        truth, _ = compute_mean_and_error(statistic, data, 1)
        error = np.hypot(mc_error, compute_mean_and_error(statistic, weighted_data, case.rows[1])[1])
        after, down, up = (compute_mean_and_error(statistic, columns, 1)[0] for columns in variants.values())
        tolerance = 3 * error + abs(truth - before) / 10
        if abs(after - truth) > tolerance:
            failures.append(f"{name}: {before:.4g} -> {after:.4g}, truth {truth:.4g} +- {tolerance:.2g}")
        elif abs(after - before) > 5 * error and abs(before) + abs(truth) > 0.14:
            down_ratio, up_ratio = (np.array([down, up]) - before) / (after - before)
            if not (0.3 < down_ratio < 0.7 and 1.2 < up_ratio < 1.9):
                failures.append(f"{name}: Down and Up are {down_ratio:.2f} and {up_ratio:.2f} times the correction")
    for name in case.unchanged_features:
        displacement = np.sqrt(np.mean((corrected[name] - mc[name]) ** 2)) / mc[name].std()
        if displacement > 0.05:
            failures.append(f"{name} moves by {displacement:.3f} sigma")
    auc_after = compute_case_auc(case, variants["_corr"], data)
    if auc_after > case.auc:
        failures.append(f"AUC {compute_case_auc(case, mc, data):.3f} -> {auc_after:.3f}")
    return failures


def train_and_evaluate(case, seed):
    """Train with default settings, and return the result of `evaluate_case`."""
    model = flowmorph.train(**make_training_arguments(case, seed), progress=False)
    corrector = flowmorph.FlowCorrector(model, variations=True)
    return evaluate_case(case, partial(corrector.correct, summary=flowmorph.Summary()))


def main(cases):
    """Run those of the dict `cases` that the command line names, and return whether any failed."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=list(cases), metavar="CASE")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    failed_names = []
    for seed, name in product(options.seeds, options.cases):
        failures = train_and_evaluate(cases[name], seed)
        print(f"{name}, seed {seed}: {'; '.join(failures) or 'passes'}", flush=True)
        if failures:
            failed_names.append(name)
    trial_count = len(options.seeds) * len(options.cases)
    print(f"{trial_count - len(failed_names)} of {trial_count} pass", *failed_names)
    return bool(failed_names)


def draw_kinematics(n, is_data, seed):
    """Return a random generator, and kinematics with a falling pT: 1% of the rows lie above 116 GeV."""
    rng = np.random.default_rng([seed, int(is_data)])
    pt = 25 * rng.random(n) ** (-1 / 3)
    return rng, {"pt": pt, "eta": rng.uniform(-2.5, 2.5, n), "phi": rng.uniform(-np.pi, np.pi, n)}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def restrict_to(values, region):
    """Return `values` inside the mask `region`, and NaN outside."""
    return np.where(region, values, np.nan)


# ---- Relations between features


@register_case(
    "iso03 iso04",
    rules={"iso03<=iso04": lambda c: c["iso03"] > c["iso04"]},
    statistics={"iso04==iso03>0": lambda c: (c["iso04"] == c["iso03"]) & (c["iso03"] > 0)},
    classifier_inputs={"ring": lambda c: c["iso04"] - c["iso03"]},
)
def draw_nested_cones(n, is_data, seed):
    """The wide cone is the narrow one plus a ring. Either may be empty."""
    rng, c = draw_kinematics(n, is_data, seed)
    occupancy = (1 + 0.1 * abs(c["eta"])) * (1.25 if is_data else 1)
    core, ring = (rng.gamma(rng.poisson(mean * occupancy), 0.8) for mean in (1.2, 0.9))
    return c | {"iso03": core, "iso04": core + ring}


@register_case(
    "e1 e9 e25",
    rules={"e1<=e9<=e25": lambda c: (c["e1"] > c["e9"]) | (c["e9"] > c["e25"])},
    statistics={"e9/e25>0.97": lambda c: c["e9"] / c["e25"] > 0.97},
    classifier_inputs={"e1/e9": lambda c: c["e1"] / c["e9"], "e9/e25": lambda c: c["e9"] / c["e25"]},
)
def draw_shower_sums(n, is_data, seed):
    """Energies in GeV of nested crystal windows. Showers are a little wider in data."""
    rng, c = draw_kinematics(n, is_data, seed)
    e25 = c["pt"] * np.cosh(c["eta"]) * rng.normal(0.96, 0.02, n)
    e9 = e25 * rng.beta(40, 2.0 if is_data else 1.6, n)
    return c | {"e1": e9 * rng.beta(8, 3.3 if is_data else 3, n), "e9": e9, "e25": e25}


@register_case(
    "pb pc pl",
    rules={"|sum-1|<0.01": lambda c: abs(c["pb"] + c["pc"] + c["pl"] - 1) > 0.01},
    statistics={"pb/(pb+pl)>0.99": lambda c: c["pb"] > 99 * c["pl"]},
    classifier_inputs={"sum": lambda c: np.round(c["pb"] + c["pc"] + c["pl"], 2)},
)
def draw_simplex(n, is_data, seed):
    """A tagger's three softmax scores, over a mix of flavours. It separates less well in data."""
    rng, c = draw_kinematics(n, is_data, seed)
    logits = rng.normal(0, 1.3, (n, 3))
    logits[np.arange(n), rng.choice(3, n, p=[0.3, 0.15, 0.55])] += (2.5 if is_data else 3) - 0.3 * abs(c["eta"])
    scores = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    return c | dict(zip(("pb", "pc", "pl"), scores.T, strict=True))


@register_case(
    "chg neu total",
    rules={"total=chg+neu to 1%": lambda c: abs(c["total"] - c["chg"] - c["neu"]) > 0.01 * c["total"]},
    classifier_inputs={"closure": lambda c: np.round((c["chg"] + c["neu"]) / c["total"], 2)},
)
def draw_exact_sum(n, is_data, seed):
    """One feature is the sum of two others."""
    rng, c = draw_kinematics(n, is_data, seed)
    chg = rng.gamma(1.5, 1.2 if is_data else 1, n)
    neu = rng.gamma(2, (0.9 if is_data else 1) + 0.1 * abs(c["eta"]), n)
    return c | {"chg": chg, "neu": neu, "total": chg + neu}


@register_case(
    "score loose tight",
    rules={
        "flags follow score": lambda c: (c["loose"] != (c["score"] > 0.5)) | (c["tight"] != (c["score"] > 0.8)),
        "tight implies loose": lambda c: c["tight"] & ~c["loose"],
    },
    statistics={"tight": lambda c: c["tight"]},
)
def draw_id_flags(n, is_data, seed):
    """An ID score, and two booleans that are cuts on it."""
    rng, c = draw_kinematics(n, is_data, seed)
    score = sigmoid(rng.normal((1.0 if is_data else 1.4) - 0.2 * abs(c["eta"]), 1.2))
    return c | {"score": score, "loose": score > 0.5, "tight": score > 0.8}


@register_case(
    "nPixel nHits nLayers",
    rules={
        "nPixel<=nLayers<=nHits": lambda c: (c["nPixel"] > c["nLayers"]) | (c["nLayers"] > c["nHits"]),
        "nLayers<=14": lambda c: c["nLayers"] > 14,
    },
    statistics={"nLayers==nHits": lambda c: c["nLayers"] == c["nHits"]},
)
def draw_hit_counts(n, is_data, seed):
    """Four pixel and ten strip layers, some of which give two hits."""
    rng, c = draw_kinematics(n, is_data, seed)
    efficiency = (0.85 if is_data else 0.92) - 0.04 * abs(c["eta"])
    pixel, strip = rng.binomial(4, efficiency), rng.binomial(10, efficiency)
    return c | {"nPixel": pixel, "nLayers": pixel + strip, "nHits": pixel + strip + rng.binomial(strip, 0.15)}


# ---- Sentinels


@register_case(
    "svMass svDist es",
    rules={
        "-999 together": lambda c: (c["svMass"] == -999) != (c["svDist"] == -999),
        "es=0 iff |eta|<1.65": lambda c: (c["es"] == 0) != (abs(c["eta"]) < 1.65),
    },
    statistics={"no vertex": lambda c: c["svMass"] == -999},
)
def draw_sentinels(n, is_data, seed):
    """Two vertex features share a -999, whose rate depends on pT and eta. A preshower exists only forward."""
    rng, c = draw_kinematics(n, is_data, seed)
    is_missing = rng.random(n) < sigmoid((-0.4 if is_data else -0.9) + 0.4 * abs(c["eta"]) - np.log(c["pt"] / 30))
    mass, distance = rng.gamma(4, 0.55 if is_data else 0.5, n), rng.exponential(c["pt"] / 100)
    es = (abs(c["eta"]) >= 1.65) * rng.gamma(3, 0.012 if is_data else 0.01, n)
    return c | {"svMass": np.where(is_missing, -999, mass), "svDist": np.where(is_missing, -999, distance), "es": es}


# ---- Conditions


@register_case(
    "x",
    statistics={
        "x>0, pt<50": lambda c: restrict_to(c["x"] > 0, c["pt"] < 50),
        "x>0, 120<pt<200": lambda c: restrict_to(c["x"] > 0, (c["pt"] > 120) & (c["pt"] < 200)),
        "x>0, pt>200": lambda c: restrict_to(c["x"] > 0, c["pt"] > 200),
    },
    rows=(200_000, 200_000),
)
def draw_high_pt(n, is_data, seed):
    """Simulation is too high at low pT, right near 120 GeV, and too low beyond."""
    rng, c = draw_kinematics(n, is_data, seed)
    return c | {"x": rng.normal(0.5 * np.log(c["pt"] / 120) * is_data, 1)}


@register_case(
    "energy",
    statistics={
        "response": lambda c: compute_response(c),
        "off by >6%": lambda c: abs(compute_response(c) - 1) > 0.06,
        "response, pt>120": lambda c: restrict_to(compute_response(c), c["pt"] > 120),
        "off by >6%, pt>120": lambda c: restrict_to(abs(compute_response(c) - 1) > 0.06, c["pt"] > 120),
    },
    classifier_inputs={"response": lambda c: compute_response(c)},
    rows=(200_000, 200_000),
)
def draw_raw_energy(n, is_data, seed):
    """An energy in GeV that the conditions fix to 2%. Its scale is 1% lower in data."""
    rng, c = draw_kinematics(n, is_data, seed)
    return c | {"energy": c["pt"] * np.cosh(c["eta"]) * rng.normal(0.99 if is_data else 1, 0.02, n)}


def compute_response(c):
    return c["energy"] / (c["pt"] * np.cosh(c["eta"]))


def is_in_hole(c):
    return (c["eta"] < -1.4) & (c["phi"] > -1.57) & (c["phi"] < -0.87)


def is_in_crack(c):
    return abs(abs(c["eta"]) - 1.5) < 0.06


@register_case(
    "x y",
    "pt eta phi",
    statistics={
        "x in hole": lambda c: restrict_to(c["x"], is_in_hole(c)),
        "x outside": lambda c: restrict_to(c["x"], ~is_in_hole(c)),
        "y in crack": lambda c: restrict_to(c["y"], is_in_crack(c)),
        "y beside crack": lambda c: restrict_to(c["y"], ~is_in_crack(c) & (abs(abs(c["eta"]) - 1.5) < 0.2)),
    },
)
def draw_dead_region(n, is_data, seed):
    """In data, x is 1.5 sigma low in an eta-phi box (2.5% of rows), and y in the eta cracks (4.8%)."""
    rng, c = draw_kinematics(n, is_data, seed)
    return c | {"x": rng.normal(-1.5 * is_data * is_in_hole(c), 1), "y": rng.normal(-1.5 * is_data * is_in_crack(c), 1)}


@register_case(
    "x",
    "pt eta phi",
    statistics={"2 x sin(phi)": lambda c: 2 * c["x"] * np.sin(c["phi"])},
)
def draw_phi_wave(n, is_data, seed):
    """A misalignment: data's mean goes as 0.15 sin(phi), which leaves the margin as it is."""
    rng, c = draw_kinematics(n, is_data, seed)
    return c | {"x": rng.normal(0.15 * is_data * np.sin(c["phi"]), 1)}


@register_case(
    "metPhi",
    "pt eta",
    rules={"|phi|<=pi": lambda c: abs(c["metPhi"]) > np.float32(np.pi)},
    statistics={"cos": lambda c: np.cos(c["metPhi"]), "sin": lambda c: np.sin(c["metPhi"])},
)
def draw_periodic(n, is_data, seed):
    """The direction of a missing momentum that is offset in data, more so at low pT."""
    rng, c = draw_kinematics(n, is_data, seed)
    offset = is_data * 15 / c["pt"]
    return c | {"metPhi": np.arctan2(rng.normal(0.5 * offset, 1), rng.normal(offset, 1))}


ERA_SHIFTS = np.array([0.3, -0.5, 0.4, 0.0, 0.6, -0.6, 0.2, -0.4])
ERA_FRACTIONS = np.array([0.2, 0.015, 0.25, 0.1, 0.2, 0.02, 0.205, 0.01])


@register_case(
    "x",
    "pt era",
    statistics={f"x, era {k}": lambda c, k=k: restrict_to(c["x"], c["era"] == k) for k in (0, 1, 5, 7)},
)
def draw_eras(n, is_data, seed):
    """Eight run periods with a shift each. Three are short, and shifted the other way."""
    rng, c = draw_kinematics(n, is_data, seed)
    era = rng.choice(8, n, p=ERA_FRACTIONS)
    return c | {"era": era, "x": rng.normal(ERA_SHIFTS[era] * is_data, 1)}


# ---- Weights and sample sizes


def draw_signal_photons(n, is_data, seed):
    rng, c = draw_kinematics(n, is_data, seed)
    iso = rng.exponential(1.15 if is_data else 1, n)
    return c | {"iso": iso, "width": rng.normal(1 + 0.02 * iso + 0.03 * is_data, 0.1)}


@register_case(
    "iso width",
    statistics={f"iso>{cut}": lambda c, cut=cut: c["iso"] > cut for cut in (2, 4, 8)}
    | {"width>1.35": lambda c: c["width"] > 1.35},
    config={"data": {"weight": "w"}},
    truth=draw_signal_photons,
    auc=0.525,
)
def draw_sweights(n, is_data, seed):
    """Data are 35% signal, over a less isolated background that sWeights from a mass peak subtract."""
    c = draw_signal_photons(n, is_data, seed)
    if not is_data:
        return c
    rng = np.random.default_rng([seed, 2])
    is_fake = rng.random(n) > 0.35
    mass = np.where(is_fake, rng.uniform(-5, 5, n), rng.normal(0, 1, n))
    shapes = np.stack([np.exp(-(mass**2) / 2) / np.sqrt(2 * np.pi), np.full(n, 0.1)])
    shapes /= np.array([0.35, 0.65]) @ shapes * n
    c["w"] = np.linalg.inv(shapes @ shapes.T)[0] @ shapes
    c["iso"] = np.where(is_fake, rng.gamma(2, 3, n), c["iso"])
    c["width"] = np.where(is_fake, rng.normal(1.4, 0.25, n), c["width"])
    return c


@register_case(
    "sip",
    statistics={f"sip>{cut}": lambda c, cut=cut: c["sip"] > cut for cut in (4, 15, 30)},
    rows=(200_000, 2_000),
)
def draw_heavy_tail(n, is_data, seed):
    """An impact-parameter significance with a power-law tail, 20% wider in data, of which there is little."""
    rng, c = draw_kinematics(n, is_data, seed)
    return c | {"sip": abs(rng.standard_t(2.5, n)) * (1.2 if is_data else 1)}


@register_case(
    "a b c", unchanged_features=("b", "c"), statistics={"a>1": lambda c: c["a"] > 1, "b>2": lambda c: c["b"] > 2}
)
def draw_bystanders(n, is_data, seed):
    """Only a is wrong, by 0.3 sigma. It is correlated with b (0.8), and not with c."""
    rng, c = draw_kinematics(n, is_data, seed)
    b = rng.normal(0, 1, n)
    return c | {"a": 0.8 * b + rng.normal(0.3 * is_data, 0.6, n), "b": b, "c": rng.normal(0.2 * c["eta"], 1)}


# ---- Peaks and modes


@register_case(
    "mass",
    statistics={
        "in peak": lambda c: abs(c["mass"] - 3.087) < 0.03,
        "in psi(2S)": lambda c: abs(c["mass"] - 3.674) < 0.03,
    },
)
def draw_resonances(n, is_data, seed):
    """Two narrow peaks on a continuum. In data they are 0.3% lower and 20% wider."""
    rng, c = draw_kinematics(n, is_data, seed)
    kind = rng.choice(3, n, p=[0.5, 0.04, 0.46])
    true = np.choose(kind, [3.097, 3.686, rng.uniform(2, 5, n)])
    width = (0.006 + 0.003 * abs(c["eta"])) * (1.2 if is_data else 1)
    return c | {"mass": true * rng.normal(0.997 if is_data else 1, width)}


def is_in_barrel(c):
    return abs(c["eta"]) < 1.479


@register_case(
    "sieie",
    rules={"mode follows eta": lambda c: (c["sieie"] < 0.017) != is_in_barrel(c)},
    statistics={
        "barrel <0.0100": lambda c: restrict_to(c["sieie"] < 0.0100, is_in_barrel(c)),
        "endcap <0.028": lambda c: restrict_to(c["sieie"] < 0.028, ~is_in_barrel(c)),
    },
)
def draw_rare_endcap(n, is_data, seed):
    """A shower width with a barrel and an endcap mode, in a central sample: 3.5% are in the endcaps."""
    rng, c = draw_kinematics(n, is_data, seed)
    c["eta"] = rng.normal(0, 0.7, n)
    centre = np.where(is_in_barrel(c), 0.0095 * (1.02 if is_data else 1), 0.027 * (1.04 if is_data else 1))
    return c | {"sieie": centre * rng.normal(1, 0.05, n)}


CASES["bystanders_last"] = replace(CASES["bystanders"], features=["c", "b", "a"])
CASES["shower_sums_2k"] = replace(CASES["shower_sums"], rows=(2_000, 2_000), auc=0.55)
CASES["bystanders_300"] = replace(CASES["bystanders"], rows=(300, 300), auc=0.58, unchanged_features=())

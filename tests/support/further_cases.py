"""More hard cases of the same kinds: rounded, shuffled, weighted, and dependent on the conditions."""

import numpy as np

from flowmorph.stats.two_sample import round_mantissa
from support import hard_cases
from support.hard_cases import draw_kinematics, make_case_decorator, restrict_to, sigmoid

CASES = {}
register_case = make_case_decorator(CASES)


def round_columns(columns, bits=10):
    return {name: round_mantissa(values, bits) for name, values in columns.items()}


@register_case(
    "neEm chHad muon neHad",
    rules={"sum is 1": lambda c: abs(c["neEm"] + c["chHad"] + c["muon"] + c["neHad"] - 1) > 0.005}
    | {"no negative fraction": lambda c: np.min([c[name] for name in ("neEm", "chHad", "muon", "neHad")], axis=0) < 0},
    statistics={"muon": lambda c: c["muon"] > 0, "no neutral hadron": lambda c: c["neHad"] == 0},
)
def draw_rounded_fractions(n, is_data, seed):
    """A jet's energy fractions with 10 bits. Two are often empty."""
    rng, c = draw_kinematics(n, is_data, seed)
    parts = rng.gamma([[2], [5 - 0.6 * is_data], [1], [1]], 1, (4, n))
    parts[2:] *= rng.random((2, n)) < [[0.1 + 0.04 * is_data], [0.7 - 0.1 * is_data]]
    return c | round_columns(dict(zip(("neEm", "chHad", "muon", "neHad"), parts / parts.sum(axis=0), strict=True)))


@register_case(
    "b c",
    rules={"b+c<=1": lambda c: c["b"] + c["c"] > 1 + 1e-6},
    statistics={"light<0.01": lambda c: c["b"] + c["c"] > 0.99},
    classifier_inputs={"light": lambda c: 1 - c["b"] - c["c"]},
)
def draw_two_of_three(n, is_data, seed):
    """Only two of three scores are stored."""
    rng, c = draw_kinematics(n, is_data, seed)
    b, charm, _ = rng.dirichlet([1, 0.8, 0.5 + 0.15 * is_data], n).T
    return c | {"b": b, "c": charm}


@register_case(
    "second lead",
    rules={
        "second<=lead<=pt": lambda c: (c["second"] > c["lead"]) | (c["lead"] > c["pt"]),
        "second is -1 or positive": lambda c: (c["second"] <= 0) & (c["second"] != -1),
    },
    statistics={"lead>0.9pt": lambda c: c["lead"] > 0.9 * c["pt"], "no second": lambda c: c["second"] == -1},
    classifier_inputs={"z": lambda c: c["lead"] / c["pt"], "ratio": lambda c: c["second"] / c["lead"]},
)
def draw_tracks_in_a_jet(n, is_data, seed):
    """The two hardest tracks stay below their jet, and the second may be missing."""
    rng, c = draw_kinematics(n, is_data, seed)
    lead = c["pt"] * rng.beta(2.5, 1.2 + 0.3 * is_data, n)
    second = np.where(rng.random(n) < 0.2 + 0.1 * is_data, -1, lead * rng.beta(2, 1, n))
    return c | {"lead": lead, "second": second}


@register_case(
    "passes iso sieie",
    rules={"the ID is its cuts": lambda c: c["passes"] != ((c["iso"] < 1.5) & (c["sieie"] < 0.0107) & (c["pt"] > 28))},
    statistics={"passes": lambda c: c["passes"]},
)
def draw_cut_based_id(n, is_data, seed):
    """A flag that is three cuts at once, one of them on a condition."""
    rng, c = draw_kinematics(n, is_data, seed)
    iso, width = rng.exponential(1 + 0.2 * is_data, n), rng.normal(0.01 + 0.0002 * is_data, 0.0007, n)
    c = {name: np.float32(values) for name, values in (c | {"iso": iso, "sieie": width}).items()}
    return c | {"passes": (c["iso"] < 1.5) & (c["sieie"] < 0.0107) & (c["pt"] > 28)}


@register_case(
    "level score",
    rules={"level follows score": lambda c: c["level"] != np.digitize(c["score"], [0.2, 0.55, 0.95])},
    statistics={"tightest": lambda c: c["level"] == 3},
)
def draw_working_points(n, is_data, seed):
    rng, c = draw_kinematics(n, is_data, seed)
    score = np.float32(sigmoid(rng.normal(0.4 - 0.4 * is_data, 1.5, n)))
    return c | {"score": score, "level": np.digitize(score, [0.2, 0.55, 0.95])}


@register_case(
    "corrected ch nh ph",
    "pt eta rho",
    rules={
        "the area is subtracted": lambda c: (
            abs(c["corrected"] - c["ch"] - c["nh"] - c["ph"] + 0.15 * c["rho"])
            > 0.01 * (c["ch"] + c["nh"] + c["ph"] + c["rho"])
        )
    },
    statistics={"corrected<0": lambda c: c["corrected"] < 0},
)
def draw_pileup_subtraction(n, is_data, seed):
    """A rounded identity with a factor and a condition."""
    rng, c = draw_kinematics(n, is_data, seed)
    rho = rng.gamma(6, 4, n)
    ch, nh, ph = rng.gamma(rng.poisson(1 + 0.2 * is_data, (3, n)), 1 + rho / 60)
    return c | round_columns({"rho": rho, "ch": ch, "nh": nh, "ph": ph, "corrected": ch + nh + ph - 0.15 * rho})


@register_case(
    "best track",
    statistics={"equal": lambda c: c["best"] == c["track"]},
    classifier_inputs={"ratio": lambda c: c["best"] / c["track"]},
)
def draw_often_the_same(n, is_data, seed):
    """A best estimate is the track's in many objects, and near it on either side in the others."""
    rng, c = draw_kinematics(n, is_data, seed)
    track = rng.lognormal(0.1 * is_data, 0.5, n)
    return c | {
        "track": track,
        "best": np.where(rng.random(n) < 0.6 - 0.1 * is_data, track, track * rng.lognormal(0, 0.1, n)),
    }


def is_in_hot_spot(c):
    return (abs(c["eta"] - 0.8) < 0.35) & (abs(c["phi"] - 2) < 0.5)


@register_case(
    "x",
    "pt eta phi",
    statistics={
        "x^2 in the hot spot": lambda c: restrict_to(c["x"] ** 2, is_in_hot_spot(c)),
        "x^2 outside": lambda c: restrict_to(c["x"] ** 2, ~is_in_hot_spot(c)),
    },
)
def draw_noisy_spot(n, is_data, seed):
    """Data is twice as wide in 2% of the detector."""
    rng, c = draw_kinematics(n, is_data, seed)
    return c | {"x": rng.normal(0, 1 + is_data * is_in_hot_spot(c))}


FLAVOURS, FLAVOUR_SHIFTS = (
    np.array([-211, -13, -11, 11, 13, 22, 130, 211]),
    np.array([0, 0.8, -0.6, -0.6, 0.8, 0, 0.3, 0]),
)


@register_case(
    "x",
    "pt pdgId",
    statistics={f"x, {k}": lambda c, k=k: restrict_to(c["x"], c["pdgId"] == k) for k in (-13, 11, 22, 130)},
)
def draw_particle_codes(n, is_data, seed):
    rng, c = draw_kinematics(n, is_data, seed)
    kind = rng.choice(8, n, p=[0.3, 0.01, 0.015, 0.015, 0.01, 0.25, 0.1, 0.3])
    return c | {"pdgId": FLAVOURS[kind], "x": rng.normal(is_data * FLAVOUR_SHIFTS[kind], 1)}


@register_case(
    "hoe iso",
    rules={
        "hoe=0 or hoe*pt>=0.9": lambda c: (c["hoe"] > 0) & (c["hoe"] * c["pt"] < 0.895),
        "iso<=0.3*pt": lambda c: c["iso"] > 0.301 * c["pt"],
    },
    statistics={"hoe=0": lambda c: c["hoe"] == 0, "iso/pt>0.25": lambda c: c["iso"] > 0.25 * c["pt"]},
    classifier_inputs={"hadronic": lambda c: c["hoe"] * c["pt"], "relative": lambda c: c["iso"] / c["pt"]},
)
def draw_thresholds(n, is_data, seed):
    """A ratio whose numerator has a threshold, and an isolation behind a cut on its ratio to pT."""
    rng, c = draw_kinematics(n, is_data, seed)
    hadronic, relative = rng.exponential(1.3 if is_data else 1, n), rng.beta(1.5 if is_data else 1.2, 1, n)
    return c | {"hoe": np.where(hadronic > 0.9, hadronic / c["pt"], 0), "iso": 0.3 * relative * c["pt"]}


@register_case(
    "x",
    "rho eta",
    statistics={
        "x, rho<6": lambda c: restrict_to(c["x"], c["rho"] < 6),
        "x, rho>55": lambda c: restrict_to(c["x"], c["rho"] > 55),
    },
    rows=(60_000, 60_000),
)
def draw_both_tails(n, is_data, seed):
    """Only the lowest and the highest pileup are wrong, and more so further out."""
    rng, c = draw_kinematics(n, is_data, seed)
    rho = rng.gamma(6, 4, n)
    return c | {
        "rho": rho,
        "x": rng.normal(is_data * (0.25 * np.maximum(8 - rho, 0) - 0.05 * np.maximum(rho - 48, 0)), 1),
    }


def is_in_dead_sector(c):
    return (c["phi"] > 2.6) & (c["eta"] > 0)


@register_case(
    "iso",
    "pt eta phi",
    statistics={
        "empty, dead": lambda c: restrict_to(c["iso"] == 0, is_in_dead_sector(c)),
        "empty": lambda c: c["iso"] == 0,
    },
)
def draw_lost_tracks(n, is_data, seed):
    """A point mass grows in a dead sector."""
    rng, c = draw_kinematics(n, is_data, seed)
    return c | {"iso": np.where(rng.random(n) < 0.3 + 0.4 * is_data * is_in_dead_sector(c), 0, rng.gamma(2, 1, n))}


def draw_shifted_slice(n, is_data, seed):
    rng, c = draw_kinematics(n, is_data, seed)
    return c | {"x": rng.normal(1.2 * is_data * (abs(c["eta"] + 0.5) < 0.1), 1)}


@register_case(
    "x",
    statistics={"x in the slice": lambda c: restrict_to(c["x"], abs(c["eta"] + 0.5) < 0.1)},
    config={"data": {"weight": "w"}},
    truth=draw_shifted_slice,
    auc=0.52,
)
def draw_subtracted_slice(n, is_data, seed):
    """A narrow region, in data from which a background is subtracted by negative weights."""
    c = draw_shifted_slice(n, is_data, seed)
    if is_data:
        rng = np.random.default_rng([seed, 3])
        kind = rng.choice(3, n, p=[0.6, 0.2, 0.2])
        c |= {"x": np.where(kind > 0, rng.normal(-1, 1.5, n), c["x"]), "w": np.where(kind == 2, -1.0, 1.0)}
    return c


@register_case(
    "mass prongs",
    rules={"the mass follows the prongs": lambda c: (c["mass"] < 0.5) != (c["prongs"] == 1)},
    statistics={
        "three prongs": lambda c: c["prongs"] == 3,
        "their mass": lambda c: restrict_to(c["mass"], c["prongs"] == 3),
    },
)
def draw_decay_modes(n, is_data, seed):
    """A feature's mode follows another feature, whose fractions are wrong."""
    rng, c = draw_kinematics(n, is_data, seed)
    three = rng.random(n) < 0.25 + 0.1 * is_data
    return c | {
        "prongs": 1 + 2 * three,
        "mass": np.where(three, rng.normal(1.2 + 0.03 * is_data, 0.1, n), rng.normal(0.2, 0.02, n)),
    }


@register_case(
    "p",
    rules={"strictly within 0 and 1": lambda c: (c["p"] <= 0) | (c["p"] >= 1)},
    statistics={"p>0.99": lambda c: c["p"] > 0.99, "p<0.01": lambda c: c["p"] < 0.01},
)
def draw_probability(n, is_data, seed):
    """No spike may appear on a bound."""
    rng, c = draw_kinematics(n, is_data, seed)
    return c | {"p": rng.beta(0.9 - 0.2 * is_data, 1.2 - 0.1 * abs(c["eta"]) * is_data, n)}


@register_case(
    "energy",
    statistics={"off by >10%": lambda c: abs(np.log(c["energy"] / (c["pt"] * np.cosh(c["eta"])))) > 0.1},
    classifier_inputs={"response": lambda c: c["energy"] / (c["pt"] * np.cosh(c["eta"]))},
)
def draw_rounded_energy(n, is_data, seed):
    """Nearly fixed by the conditions, with 8 bits, and wider in data."""
    rng, c = draw_kinematics(n, is_data, seed)
    return c | round_columns({"energy": c["pt"] * np.cosh(c["eta"]) * rng.lognormal(0, 0.04 + 0.015 * is_data, n)}, 8)


ALL_CASES = hard_cases.CASES | CASES

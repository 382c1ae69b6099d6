"""Small samples, models and file writers for the tests."""

import functools
import warnings

import awkward as ak
import numpy as np
import torch
import uproot
from coffea.nanoevents import NanoEventsFactory
from packaging.version import Version

import flowmorph
from flowmorph.correction.flow import program as correction_program
from flowmorph.correction.flow.reference import ReferenceEngine
from flowmorph.engines.cpu import CpuEngine
from flowmorph.jets.flows import program as jet_program

OLD_UPROOT = Version(uproot.__version__) < Version("5.7")


def train_small_model(mc_rows, data_rows, features, conditions=(), **settings):
    """Train the smallest network unless `settings` give a size, since the architecture search outlasts the fit."""
    size = {} if settings.keys() & {"hidden", "bins", "fits"} else {"hidden": 12, "bins": 4}
    config = {"features": features, "conditions": conditions, "steps": 300, "fits": 1, **size, **settings}
    return flowmorph.train(config, mc=mc_rows, data=data_rows, progress=False)


PHOTON_ANALYSIS = {
    "collection": "Photon",
    "features": ["r9", "hoe"],
    "conditions": ["pt", "abs(eta)", "Rho_fixedGridRhoFastjetAll"],
    "categories": {"barrel": "abs(eta) < 1.44", "endcap": "abs(eta) > 1.57"},
}


def _vary_up_and_down(values):
    return ak.concatenate([values[:, None] * 1.25, values[:, None] * 0.75], axis=1)


def add_scale(records, field="pt", name="scale"):
    records.add_systematic(name, "UpDownSystematic", field, _vary_up_and_down)
    return records


def build_program(model):
    return (jet_program if isinstance(model, flowmorph.JetModel) else correction_program).build_program(model)


def make_mixed_features(n, shift, seed):
    """Point masses below, inside and above a continuum, integers, a flag and rounding."""
    rng = np.random.default_rng(seed)
    c = rng.normal(size=n)
    uniforms = rng.random((3, n)) + 0.05 * np.tanh(c)
    return {
        "c": c,
        "smooth": rng.normal(c * (0.5 + 0.3 * shift) + 0.3 * shift),
        "three": np.select(
            [uniforms[0] < 0.1, uniforms[0] < 0.3 + 0.1 * shift, uniforms[0] > 0.9], [-99, 0, 9], rng.normal(c)
        ),
        "count": rng.poisson(12 + 2 * shift + np.tanh(c)),
        "flag": uniforms[1] < 0.3 + 0.2 * shift,
        "rounded": np.round(rng.normal(0.2 * shift, 1, n), 1),
    }


def compute_engine_errors(model, rows):
    """Return |fused - reference| and |reference - input| in standard deviations, of shape (n_features, n_rows)."""
    header = model.header
    inputs = np.stack([rows[name] for name in header.inputs]).astype(np.float32)
    noise = np.random.default_rng(0).uniform(1e-7, 1 - 1e-7, (len(header.coordinates), inputs.shape[1]))
    actual = CpuEngine(build_program(model))(inputs, np.float32(noise))
    expected = ReferenceEngine(model)(torch.tensor(inputs), torch.tensor(np.float32(noise))).numpy()
    assert np.mean(actual[-1] != expected[-1]) < 1e-3
    sigma = np.array([[feature.sigma] for feature in header.features])
    return np.abs(actual - expected)[:-1] / sigma, np.abs(expected[:-1] - inputs[: len(sigma)]) / sigma


def open_nanoevents(path, mode="virtual", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # coffea's warnings about old and slimmed files
        return NanoEventsFactory.from_root({str(path): "Events"}, mode=mode, **options).events()


def arrays_equal(a, b):
    """Equal shapes and values, with NaN equal to NaN."""
    return ak.array_equal(a, b, equal_nan=True, check_parameters=False, same_content_types=False)


def compute_ks_distance(a, b, weight=None):
    """The Kolmogorov distance between two samples, of which the first may have weights."""
    grid = np.unique(np.quantile(b, np.linspace(0, 1, 200), method="nearest"))
    return max(abs(np.average(a <= x, weights=weight) - np.mean(b <= x)) for x in grid)


def read_tree(path, name="Events", branches=None):
    with uproot.open(path) as file:
        return file[name].arrays(branches)


def write_tree(path, branches, name="Events"):
    with uproot.recreate(path) as file:
        file.mktree(name, {key: ak.type(values).content for key, values in branches.items()}).extend(branches)
    return path


def write_rntuple(path, branches):
    with uproot.recreate(path) as file:
        ntuple = file.mkrntuple("Events", ak.Array(branches)[:1000])
        if len(remainder := ak.Array(branches)[1000:]):
            ntuple.extend(remainder)


def write_parquet(path, branches):
    ak.to_parquet(ak.Array(branches), path, row_group_size=1000)


def make_toy_jets(n, seed=0, slots=8):
    """Two-prong jets in JetNet's layout, with from 2 to `slots` particles."""
    rng = np.random.default_rng(seed)
    is_valid = np.arange(slots) < np.minimum(2 + rng.poisson(0.7 * slots, (n, 1)), slots)
    pt = -np.sort(-rng.exponential(size=(n, slots)), axis=1) * is_valid
    pt /= pt.sum(axis=1, keepdims=True)
    prong = rng.uniform(0.1, 0.3, (n, 1)) * np.exp(2j * np.pi * rng.random((n, 1)))
    position = prong * rng.integers(2, size=(n, slots)) + rng.normal(0, 0.03, (n, slots, 2)) @ [1, 1j]
    position = (position - (pt * position).sum(axis=1, keepdims=True)) * is_valid
    return np.stack([position.real, position.imag, pt, is_valid], axis=2).astype(np.float32)


def compute_jet_masses(jets):
    """Compute sqrt(E^2 - p^2) in float64, independently of the package's formula."""
    eta, phi, pt = np.moveaxis(jets[..., :3].astype(np.float64), 2, 0)
    energy, *momentum = ((pt * f).sum(axis=1) for f in (np.cosh(eta), np.sinh(eta), np.cos(phi), np.sin(phi)))
    return np.sqrt(np.maximum(energy**2 - np.square(momentum).sum(axis=0), 0))


@functools.cache
def get_jet_model(variant, slots=8, steps=None):
    sizes = {"hidden": 30, "blocks": 1, "bins": 5} | ({} if variant == "sequential" else {"couplings": 3})
    pt = np.random.default_rng(0).uniform(800, 1200, 3000)
    jets = flowmorph.Jets.from_padded(make_toy_jets(3000, slots=slots), pt=pt, eta=2.1 * np.sin(pt))
    return flowmorph.train_jets(
        jets, variant=variant, steps=steps or (400 if variant == "sequential" else 60), sizes=sizes
    )


def make_wide_jets(n, seed=0, mass=80.4, slots=16):
    """Complete jets of 300 to 3,000 GeV with a narrow mass. The multiplicity grows with pT, tracks end at |eta| = 1."""
    rng = np.random.default_rng(seed)
    pt, eta = 300 * 10 ** rng.random(n), rng.uniform(-2, 2, n)
    is_valid = np.arange(slots) < 4 + rng.poisson(1 + 3 * np.log(pt / 300))[:, None]
    pt_fractions = (0.5 + rng.exponential(size=(n, slots))) * is_valid
    pt_fractions /= pt_fractions.sum(axis=1, keepdims=True)
    offsets, masses = rng.normal(0, 0.05, (n, slots, 2)), rng.normal(mass, 1, n)
    offsets -= (pt_fractions[..., None] * offsets).sum(axis=1, keepdims=True)
    for _ in range(4):
        offsets *= (masses / pt / compute_jet_masses(np.dstack([offsets, pt_fractions])))[:, None, None]
    fields = {"pt": pt_fractions * pt[:, None], "eta": offsets[..., 0] + eta[:, None], "phi": offsets[..., 1]}
    charged = (np.abs(fields["eta"]) < 1) & (rng.random(is_valid.shape) < 0.7)
    fields["pdgId"] = np.where(charged, rng.choice([-211, 211], is_valid.shape), 22)
    return flowmorph.read_jets(ak.zip(fields)[ak.from_regular(is_valid)])


@functools.cache
def get_wide_model():
    classes = {"w": make_wide_jets(4000), "top": make_wide_jets(4000, 1, 172.5)}
    return flowmorph.train_jets(classes, steps=500, sizes={"hidden": 32, "blocks": 1, "bins": 5})

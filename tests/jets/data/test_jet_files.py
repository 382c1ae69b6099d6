"""Reading and writing jets, and the commands `jets train`, `generate` and `score`."""

import hashlib
import json
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import awkward as ak
import h5py
import numpy as np
import pytest
import requests
import vector
from support.helpers import compute_jet_masses, get_jet_model, make_toy_jets, read_tree, write_tree

from flowmorph import FlowmorphError, JetGenerator, Jets, read_jets, score_jets
from flowmorph.cli import main
from flowmorph.jets.data.kinematics import ETA, MASK, PHI, PT
from flowmorph.jets.data.particle_types import get_charges


def write_jetnet_file(path, jets):
    pt = np.linspace(900, 1100, len(jets))
    with h5py.File(path, "w") as file:
        file["particle_features"] = jets
        file["jet_features"] = np.column_stack(
            [pt, np.sin(pt), pt * compute_jet_masses(jets), jets[..., MASK].sum(axis=1)]
        )
    return path


def run_command(command):
    return main(command.split())


def drop_padding(values, jets):
    return values[ak.from_regular(jets[..., MASK] > 0)]


def make_absolute_constituents(jets):
    """Return jagged constituents for jets at pT = 1000, eta = 1.5 and phi = 3.1, which straddle phi = pi."""
    phi = (jets[..., PHI] + 3.1 + np.pi) % (2 * np.pi) - np.pi
    return drop_padding(ak.zip({"pt": 1000 * jets[..., PT], "eta": jets[..., ETA] + 1.5, "phi": phi}), jets)


def test_read_jets_is_independent_of_order_mask_and_container():
    jets = make_toy_jets(100)
    permutations = np.random.default_rng(0).permuted(np.arange(8)[None].repeat(100, axis=0), axis=1)
    masked = np.take_along_axis(jets, permutations[..., None], axis=1).astype(np.float64)
    unmasked = masked[..., :MASK].copy()
    masked[masked[..., MASK] == 0, :MASK] = [np.nan, 7, -1]
    original = masked.copy()
    records = ak.zip({"eta_rel": jets[..., ETA], "phi_rel": jets[..., PHI], "pt_rel": jets[..., PT]})
    for source in (masked, unmasked, unmasked.tolist(), ak.Array(unmasked), records):
        assert np.array_equal(read_jets(source).particles, jets[..., :MASK])
    assert np.array_equal(read_jets(masked, particles=3, rows=slice(10, 20)).particles, jets[10:20, :3, :MASK])
    assert np.array_equal(masked, original, equal_nan=True)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (ETA, np.nan, "not finite"),
        (PT, np.inf, "not finite"),
        (PT, -0.1, "negative pT"),
        (PT, 500, "too large to be relative"),
        (MASK, 0.14, "not a mask"),
    ],
)
def test_read_jets_reports_first_invalid_jet_and_value(column, value, message, tmp_path):
    jets = make_toy_jets(300)
    path = write_jetnet_file(tmp_path / "jets.hdf5", jets)
    jets[[123, 200], 1, column] = value
    with h5py.File(path, "r+") as file:
        file["particle_features"][:] = jets
    for source, prefix in ((jets, "^"), (path, "jets.hdf5: ")):
        with pytest.raises(FlowmorphError, match=rf"{prefix}jet 123 .*{message}.*\(got {value}\)"):
            read_jets(source, rows=slice(100, None))


@pytest.mark.parametrize("source", [np.zeros((5, 90)), np.zeros((5, 3, 30)), [[[0, 0, 1]], []]])
def test_read_jets_rejects_invalid_shape(source):
    with pytest.raises(FlowmorphError, match="jets must"):
        read_jets(source)


def test_read_jets_rejects_files_without_jets(tmp_path):
    content = write_jetnet_file(tmp_path / "valid.hdf5", make_toy_jets(300)).read_bytes()
    h5py.File(tmp_path / "empty.h5", "w").close()
    (tmp_path / "truncated.hdf5").write_bytes(content[:5000])
    (tmp_path / "text.hdf5").write_text("jets")
    write_tree(tmp_path / "flat.root", {"x": np.arange(3)})
    message_by_file = {
        "empty.h5": "no data set",
        "truncated.hdf5": "cannot be read",
        "text.hdf5": "not an HDF5",
        "flat.root": "has none",
        "valid.hdf": "Did you mean 'valid.hdf5'",
    }
    for name, message in message_by_file.items():
        with pytest.raises(FlowmorphError, match=message):
            read_jets(tmp_path / name)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda jets, axis: jets + axis * [1, 1, 0], "off its axis"),
        (lambda jets, axis: jets + axis * [1, 0, 0], "off its axis"),
        (lambda jets, axis: jets * [1, 1, 5], "far more pT"),
        (lambda jets, axis: [[[2, 0, 0.5], [-2, 0, 0.5]]], "spread too widely"),
    ],
)
def test_read_jets_rejects_coordinates_not_relative_to_one_jet(transform, message):
    axis = np.random.default_rng(0).uniform(-2, 2, (300, 1, 3))
    with pytest.raises(FlowmorphError, match=message):
        read_jets(transform(make_toy_jets(300)[..., :MASK], axis))


def test_pdg_ids_are_sorted_with_their_particles():
    jets = make_toy_jets(100)
    pdg_id = np.where(jets[..., PT] > 0.2, 130, -211)
    pdg_id[jets[..., MASK] == 0] = 0
    constituents = ak.with_field(make_absolute_constituents(jets), drop_padding(ak.Array(pdg_id), jets), "pdgId")
    for actual in (Jets.from_padded(jets[:, ::-1], pdg_id=pdg_id[:, ::-1]), read_jets(constituents[:, ::-1])):
        assert np.array_equal(actual.pdg_id, pdg_id)
        assert np.array_equal(actual.charge, np.where(pdg_id == -211, -1, 0))
    with pytest.raises(FlowmorphError, match="jet 0 has a pdgId that is 0"):
        Jets.from_padded(jets, pdg_id=np.zeros_like(pdg_id))


def test_get_charges_follows_pdg_numbering():
    leptons_and_photon = {11: -1, -13: 1, 12: 0, 22: 0}
    forward_candidates = {1: 0, 2: 0}
    mesons = {211: 1, 111: 0, 130: 0, 310: 0, -321: -1, 411: 1, 421: 0, 521: 1}
    baryons = {2212: 1, -2112: 0, 3112: -1, 3122: 0, 3222: 1, -3334: 1, 2224: 2}
    helium = {1000020040: 2}
    expected = leptons_and_photon | forward_candidates | mesons | baryons | helium
    assert get_charges(np.array(list(expected))).tolist() == list(expected.values())


@pytest.mark.parametrize(("collection", "index_field"), [("PFCands", "pFCandsIdx"), ("PFCand", "pfCandIdx")])
def test_association_table_gives_puppi_weighted_constituents(collection, index_field, tmp_path):
    """In the first event, one jet has no candidates, one candidate is in no jet, and one has zero weight."""
    fat_jets = {"pt": [[100.0, 30], [], [200]], "eta": [[1.0, 0], [], [-1]], "phi": [[0.0, 2], [], [3]]}
    candidates = {
        "pt": [[7.0, 20, 160, 9], [5], [200]],
        "eta": [[4.0, 1.2, 1, 1], [0], [-1]],
        "phi": [[0.0] * 4, [0], [3]],
        "puppiWeight": [[1, 1, 0.5, 0], [1], [1]],
        "pdgId": [[1, 22, -211, 130], [22], [13]],
    }
    table = {"jetIdx": [[0, 0, 0], [], [0]], index_field: [[1, 3, 2], [], [0]]}

    def write_file():
        branches = {"FatJet": fat_jets, collection: candidates, f"FatJet{collection}": table}
        return write_tree(tmp_path / "nano.root", {name: ak.zip(fields) for name, fields in branches.items()})

    path = write_file()
    jets = read_jets(path)
    np.testing.assert_allclose(jets.particles, [[[0, 0, 0.8], [0.2, 0, 0.2]], [[0, 0, 1], [0, 0, 0]]], atol=1e-6)
    assert jets.pt.tolist() == [100, 200]
    assert jets.pdg_id.tolist() == [[-211, 22], [13, 0]]
    with pytest.raises(FlowmorphError, match=f"whole events.*FatJet{collection}"):
        read_jets(path, collection=collection)
    table[index_field][0][0] = 4
    with pytest.raises(FlowmorphError, match="points past the end"):
        read_jets(write_file())


def test_only_association_table_is_selected_despite_counter_branches(tmp_path):
    """uproot writes a counter `n<branch>` for each jagged branch that is not part of a record."""
    momentum = {"pt": 100.0, "eta": 0.5, "phi": 1.0}
    collections = {"FatJet": momentum, "PFCand": momentum, "FatJetPFCand": {"jetIdx": 0, "pfCandIdx": 0}}
    branches = {}
    for collection, fields in collections.items():
        branches |= {f"{collection}_{field}": ak.Array([[value], []]) for field, value in fields.items()}
    path = write_tree(tmp_path / "nano.root", branches)
    assert "nFatJetPFCand_jetIdx" in read_tree(path).fields
    np.testing.assert_allclose(read_jets(path).particles, [[[0, 0, 1]]], atol=1e-6)


@pytest.mark.parametrize(("name", "table"), [("pfnano", "FatJetPFCands"), ("nano_tt_v15", "FatJetPFCand")])
def test_nanoaod_constituents_sum_to_raw_jet_pt(ntuples, name, table):
    jets = read_jets(ntuples / f"{name}.root", collection=table)
    events = read_tree(ntuples / f"{name}.root", branches=["FatJet_pt", "FatJet_rawFactor"])
    raw_fractions = ak.flatten(1 - events.FatJet_rawFactor).tolist()
    raw_fraction_by_pt = dict(zip(ak.flatten(events.FatJet_pt).tolist(), raw_fractions, strict=True))
    expected = [raw_fraction_by_pt[pt] for pt in jets.pt.tolist()]
    _, _, actual = jets.conditions()
    assert np.median(np.abs(actual - expected)) < 0.005


@pytest.mark.parametrize("particle_count", [None, 30, 77])
def test_read_jets_truncates_150_particle_file(particle_count, tmp_path):
    jets = make_toy_jets(50, slots=150)
    path = write_jetnet_file(tmp_path / "t150.hdf5", jets)
    assert np.array_equal(read_jets(path, particles=particle_count).particles, jets[:, :particle_count, :MASK])


def test_read_jets_converts_absolute_constituents_from_awkward_and_root(tmp_path):
    jets = make_toy_jets(100)
    polar = make_absolute_constituents(jets)
    cartesian = {
        "px": polar.pt * np.cos(polar.phi),
        "py": polar.pt * np.sin(polar.phi),
        "pz": polar.pt * np.sinh(polar.eta),
    }
    axis = {"jet_pt": np.full(100, 1000.0), "jet_eta": np.full(100, 1.5), "jet_phi": np.full(100, 3.1)}
    path = write_tree(tmp_path / "jets.root", {"part": ak.zip(cartesian), "other": polar[:, :1]} | axis, "tree")
    with pytest.raises(FlowmorphError, match="Available: 'other', 'part'"):
        read_jets(path)
    np.testing.assert_allclose(read_jets(path, collection="part").particles, jets[..., :MASK], atol=1e-5)

    # Without jet branches, the axis is that of the constituents' sum.
    sources = [
        polar[:, ::-1],
        ak.unflatten(polar, [60, 0, 40]),
        ak.zip(cartesian),
        vector.zip(cartesian),
        vector.zip({name: polar[name] for name in polar.fields}),
    ]
    for source in sources:
        actual = read_jets(source)
        np.testing.assert_allclose(actual.particles, jets[..., :MASK], atol=0.02)
        np.testing.assert_allclose(actual.pt, 1000, rtol=0.02)


def test_jetnet_class_is_downloaded_once(tmp_path, monkeypatch):
    """jetnet's loader runs unmodified, against a server on loopback instead of Zenodo."""
    jets = make_toy_jets(300, slots=30)
    checksum = hashlib.md5(write_jetnet_file(tmp_path / "t.hdf5", jets).read_bytes()).hexdigest()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    base_url = f"http://127.0.0.1:{server.server_port}"
    record = {"files": [{"filename": "t.hdf5", "checksum": checksum, "links": {"download": f"{base_url}/t.hdf5"}}]}
    (tmp_path / "6975118").write_text(json.dumps(record))  # JetNet's record number on Zenodo
    session = requests.Session()
    session.trust_env = False

    def get_from_loopback(url, **options):
        return session.get(f"{base_url}/{url.rpartition('/')[2]}", **options)

    monkeypatch.setattr(requests, "get", get_from_loopback)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "wasserstein", None)
    try:
        downloaded = read_jets("top")
    finally:
        server.shutdown()
        server.server_close()
    with session, pytest.raises(FlowmorphError, match="no file 'g', and JetNet's class of that name cannot be"):
        read_jets("g")
    assert np.array_equal(downloaded.particles, jets[..., :MASK])
    assert np.array_equal(read_jets("t").particles, downloaded.particles)


@pytest.mark.slow
def test_write_stores_same_jets_in_hdf5_and_root(tmp_path, monkeypatch):
    monkeypatch.setattr("flowmorph.jets.generate.generator.SLOTS_PER_BATCH", 1000)
    monkeypatch.setattr("flowmorph.jets.generate.generator.JETS_PER_BLOCK", 64)
    generator = JetGenerator(get_jet_model("sequential"))
    jets = generator.generate(700, seed=5)
    for name in ("jets.hdf5", "jets.root"):
        generator.write(tmp_path / name, 0)
        generator.write(tmp_path / name, 700, seed=5)
    with h5py.File(tmp_path / "jets.hdf5") as file:
        assert np.array_equal(file["particle_features"], jets)
        pt, eta, mass, multiplicity = file["jet_features"][:].T
    np.testing.assert_allclose(mass / pt, compute_jet_masses(jets), rtol=1e-4)
    assert np.array_equal(multiplicity, jets[..., MASK].sum(axis=1))
    assert (pt.min(), pt.max()) == pytest.approx((800, 1200), abs=20)
    tree = read_tree(tmp_path / "jets.root")
    assert np.array_equal([tree.Jet_pt, tree.Jet_eta, tree.nConstituent], [pt, eta, multiplicity])
    np.testing.assert_allclose(read_jets(tmp_path / "jets.root").particles, jets[..., :MASK], atol=1e-6)


@pytest.mark.parametrize("name", ["jets.hdf5", "jets.root"])
def test_generate_command_output_reads_back_with_types(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_command(f"jets generate ak8 -n 20 --label w --seed 3 --start 5 -q -o {name}") == 0
    expected = JetGenerator.from_file("ak8").sample(20, label="w", seed=3, start=5)
    actual = read_jets(name).leading(150)
    np.testing.assert_allclose(actual.particles, expected.particles, atol=1e-6)
    assert np.array_equal(actual.pdg_id, expected.pdg_id)
    assert np.array_equal([actual.pt, actual.eta, actual.mass], [expected.pt, expected.eta, expected.mass])


@pytest.mark.slow
def test_commands_train_inspect_generate_and_score(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    original = write_jetnet_file(Path("jets.hdf5"), make_toy_jets(1000)).read_bytes()
    train = "jets train jets.hdf5 --variant cnf-mn --steps 20 --rows :600 --particles 6 --couplings 2 --hidden 16"
    score = "jets score generated.root --reference jets.hdf5"
    assert run_command(f"{train} -o model.safetensors") == 0
    assert run_command("inspect model.safetensors") == 0
    assert run_command("jets generate model.safetensors -n 500 --seed 1 -o generated.root") == 0
    assert run_command(f"{score} --most 400 -o scores --metrics w1m fpnd auc --w1-batch 900") == 0
    output = capsys.readouterr().out
    for text in ("cnf-mn, up to 6 particles", "jets: 600", "400 jets against 400", "FPND"):
        assert text in output

    metrics = json.loads(Path("scores/metrics.json").read_text())
    scores = score_jets("generated.root", "jets.hdf5", most=400, metrics=["w1m", "fpnd"], w1_batch=900)
    for name, measurement in scores.values.items():
        assert metrics[name]["value"] == measurement.value
        assert metrics[name]["floor"] == scores.floors[name].value
    assert {"inclusive.png", "mass.pdf"} <= {path.name for path in Path("scores/figures").iterdir()}

    message_by_command = {
        f"{train} -o jets.hdf5": "exists and is not a model",
        "jets generate model.safetensors -n 5 -o jets.hdf5": "does not hold generated jets",
        "jets generate model.safetensors -n 5 -o generated.csv": "must end in .hdf5",
        "jets generate model.safetensors -n 5 -o generated.root --multiplicity 7": "from 1 to 6",
        "jets generate tops -n 5 -o generated.root": "'top'",
        f"{score} --metrics w1": "Did you mean",
    }
    for command, message in message_by_command.items():
        assert run_command(command) == 1
        assert message in capsys.readouterr().err
    assert Path("jets.hdf5").read_bytes() == original
    assert len(read_jets("generated.root")) == 500
    assert {path.name for path in tmp_path.iterdir()} == {"jets.hdf5", "model.safetensors", "generated.root", "scores"}

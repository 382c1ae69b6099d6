"""A damaged or crafted file gives a valid result or a FlowmorphError. `--hypothesis-profile long` runs more cases."""

import contextlib
import copy
import random
import resource
import subprocess
import sys
from functools import partial, reduce
from operator import getitem

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest
import uproot
from hypothesis import given, settings
from hypothesis import strategies as st
from support.helpers import arrays_equal, read_tree, write_parquet, write_rntuple, write_tree
from support.paths import FROZEN

import flowmorph
from flowmorph import Correction, FlowCorrector, FlowmorphError, JetGenerator, JetModel
from flowmorph.modelfile import file

# Extreme values may overflow in intermediate steps, as long as the result is finite.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
BRANCHES = ["event", *(f"Photon_{name}" for name in ("r9", "sieie", "hoe", "pt", "eta", "s4"))]  # s4 is not an input
EDGE_CASE_VALUES = [None, True, -1, 0, 1, 3, 2**70, -1e308, 1e308, 1e-320, "", "x", "pt > 0", [], [0], [1, 0], {}]


def iter_key_paths(node, path=()):
    """Yield the key path of every value in a JSON header, in preorder."""
    if path:
        yield path
    if isinstance(node, dict):
        for key, value in node.items():
            yield from iter_key_paths(value, (*path, key))
    elif isinstance(node, list):
        for index, value in enumerate(node):
            yield from iter_key_paths(value, (*path, index))


def write_mutated_model(model, rng, path):
    """Write `model` with one header value or one array changed, and with a valid digest."""
    header = copy.deepcopy(model.header.as_json())
    arrays = dict(model.arrays)
    if rng.random() < 0.5:
        *parents, key = rng.choice(list(iter_key_paths(header)))
        reduce(getitem, parents, header)[key] = rng.choice(EDGE_CASE_VALUES)
    else:
        name = rng.choice(sorted(arrays))
        mutations = [
            lambda array: array[..., :0],
            lambda array: array[::-1],
            np.zeros_like,
            lambda array: array * -3e30,
            lambda array: array[..., 1:],
        ]
        with np.errstate(all="ignore"):
            arrays[name] = rng.choice(mutations)(arrays[name]).astype(arrays[name].dtype, order="C")
    file.write_model_file(path, model.TASK, header, arrays)
    return path


def check_mutations(model, run_model, path, mutation_count):
    """Check that the unchanged model works, and that some mutations give finite values and the others raise."""
    file.write_model_file(path, model.TASK, model.header.as_json(), dict(model.arrays))
    assert all(np.isfinite(values).all() for values in run_model(path))
    error_count = 0
    for seed in range(mutation_count):
        try:
            flowmorph.inspect(write_mutated_model(model, random.Random(seed), path))
            assert all(np.isfinite(values).all() for values in run_model(path)), seed
        except FlowmorphError:
            error_count += 1
    assert 0 < error_count < mutation_count


@pytest.mark.slow
def test_mutated_correction_works_or_raises(tmp_path):
    def run_model(path):
        with np.load(FROZEN / "correction_format1.npz") as rows:
            return FlowCorrector.from_file(path, variations=True, replicas=True).correct(dict(rows)).values()

    model = Correction.from_file(FROZEN / "correction_format1.safetensors")
    check_mutations(model, run_model, tmp_path / "tampered.safetensors", settings().max_examples)


@pytest.mark.slow
@pytest.mark.parametrize("model_path", sorted(FROZEN.glob("jets*.safetensors")), ids=lambda path: path.stem)
def test_mutated_jet_model_works_or_raises(tmp_path, model_path):
    def run_model(path):
        generator = JetGenerator.from_file(path)
        return [generator.generate(20, label=0 if generator.labels else None)]

    check_mutations(
        JetModel.from_file(model_path), run_model, tmp_path / "tampered.safetensors", settings().max_examples
    )


def write_sparse_safetensors(path, header, size):
    """Write a safetensors header, followed by `size` bytes of a sparse file."""
    with path.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        stream.truncate(8 + len(header) + size)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes((2**60).to_bytes(8, "little") + b"{}"), "damaged"),
        (
            partial(
                write_sparse_safetensors, header=b'{"a":{"dtype":"F32","shape":[1e12],"data_offsets":[0,4]}}', size=4
            ),
            "damaged",
        ),
        (partial(write_sparse_safetensors, header=b"{}", size=50 << 30), "over 512 MB"),
        (partial(write_sparse_safetensors, header=b"{" + b" " * (90 << 20) + b"}", size=0), "not a flowmorph model"),
        (lambda path: file.write_model_file(path, "jets", {"variant": "vnf", "particles": 10**12}, {}), "particles"),
    ],
)
def test_oversized_model_is_rejected_within_memory_limit(tmp_path, write, message):
    write(tmp_path / "m")
    command = [sys.executable, "-m", "flowmorph", "inspect", tmp_path / "m"]
    limit_memory = partial(resource.setrlimit, resource.RLIMIT_DATA, (400 << 20, 400 << 20))
    process = subprocess.run(
        command, preexec_fn=limit_memory, env={"OMP_NUM_THREADS": "1"}, capture_output=True, check=False
    )
    (line,) = process.stderr.decode().splitlines()
    assert process.returncode == 1
    assert message in line


@pytest.fixture(scope="module", params=[write_tree, write_rntuple, write_parquet])
def ntuple(request, toy_files, tmp_path_factory):
    """A small file that consists mainly of metadata."""
    path = tmp_path_factory.mktemp("fuzz") / "in"
    rows = read_tree(toy_files / "mc.root")[:20]
    request.param(path, {name: rows[name] for name in BRANCHES})
    return path


def read_intact_branches(path):
    """Return the branches that can be read."""
    branches = {}
    for name in [*BRANCHES, "Photon_hoe_corr"]:
        with contextlib.suppress(Exception):
            if path.read_bytes().startswith(b"PAR1"):
                branches[name] = ak.from_arrow(pq.read_table(path, columns=[name])[name])
            else:
                branches[name] = read_tree(path, branches=name)[name]
    return branches


def check_apply(model_file, content, directory, friend=False):
    corrector = FlowCorrector.from_file(model_file, is_data=False)
    (directory / "in").write_bytes(content)
    try:
        flowmorph.apply(corrector, directory / "in", directory / "out", friend=friend, progress=False)
    except FlowmorphError:
        assert not (directory / "out" / "in").exists()
    else:
        before = read_intact_branches(directory / "in")
        after = read_intact_branches(directory / "out" / "in")
        if set(BRANCHES[:-1]) <= set(before):
            assert arrays_equal(after["Photon_hoe_corr"], corrector(before)["Photon_hoe_corr"])
        assert friend or all(arrays_equal(after[name], values) for name, values in before.items())
    assert (directory / "in").read_bytes() == content


@pytest.mark.parametrize("friend", [False, True])
def test_undamaged_ntuple_is_corrected(model_file, ntuple, tmp_path, friend):
    check_apply(model_file, ntuple.read_bytes(), tmp_path, friend)
    assert "Photon_hoe_corr" in read_intact_branches(tmp_path / "out" / "in")


@pytest.mark.slow
@given(st.integers(0, 2**32), st.booleans())
def test_damaged_ntuple_is_corrected_or_raises(model_file, ntuple, tmp_path_factory, seed, friend):
    rng = np.random.default_rng(seed)
    content = np.fromfile(ntuple, np.uint8)
    offsets = rng.choice(np.flatnonzero(content)) + np.arange(rng.integers(-3, 1), 1)
    content[offsets] = rng.choice([0, 1, 127, 255, rng.integers(256)])
    check_apply(model_file, content.tobytes(), tmp_path_factory.mktemp("damaged"), friend)


@pytest.mark.slow
@pytest.mark.parametrize("ntuple", [write_tree], indirect=True)
def test_damaged_free_list_loses_no_branch(model_file, ntuple, tmp_path_factory):
    with uproot.open(ntuple) as root_file:
        end = root_file.file.fSeekFree + root_file.file.fNbytesFree
    for offset in range(end - 30, end):
        content = bytearray(ntuple.read_bytes())
        content[offset] = 1
        check_apply(model_file, bytes(content), tmp_path_factory.mktemp("damaged"))

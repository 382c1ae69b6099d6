"""ROOT writes ntuples in many forms, and reads their corrected copies, directly and after a merge."""

import json
import shutil
import subprocess
from collections import defaultdict
from typing import NamedTuple

import awkward as ak
import numpy as np
import pytest
import uproot
from support.helpers import OLD_UPROOT, arrays_equal, read_tree, train_small_model
from support.paths import ROOT_SCRIPTS, SHARED
from support.root_programs import run_root

from flowmorph import FlowCorrector, FlowmorphError
from flowmorph.correction.batch.file_copy import write_corrected_file
from flowmorph.io.ntuples import base, open_ntuple, open_ntuples, read_output_metadata
from flowmorph.io.ntuples.root_writer import leaf_streamers, objects, ttree_records

SCRIPT = ROOT_SCRIPTS / "forms.C"
# ROOT fails to merge these inputs too: pages without checksums, and an RNTuple in a directory.
UNMERGEABLE = ("rn_404.root", "rn_directory.root")
requires_new_uproot = pytest.mark.skipif(OLD_UPROOT, reason="this uproot cannot read the RNTuples of ROOT 6.40")


@pytest.fixture(scope="module")
def shift_model():
    rng = np.random.default_rng(0)
    return train_small_model({"x": rng.normal(0.5, 0.5, 4000)}, {"x": rng.normal(0.6, 0.5, 4000)}, ["x"], steps=30)


def write_output(model, source, target, features=("x",), trees=(), friend=False):
    return write_corrected_file(
        str(source),
        trees,
        target,
        friend=friend,
        correctors=[FlowCorrector(model, name_map={"x": feature}) for feature in features],
        recipe={},
        is_data=False,
        check=lambda _: None,
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("forms")
    (directory / "forms.txt").write_text(run_root("root", "-l", "-b", "-q", f'{SCRIPT}("write")', cwd=directory))
    return directory


@pytest.fixture(autouse=True)
def sparse_copies(monkeypatch):
    """Copy with `cp`, which keeps the large files sparse."""
    monkeypatch.setattr(
        shutil, "copyfile", lambda source, target, **_: subprocess.run(["cp", source, target], check=True)
    )


class Form(NamedTuple):
    """One stored feature, as forms.C prints it."""

    file: str
    tree: str
    feature: str  # flowmorph's name
    root_expression: str  # the same feature for TTreeFormula


def run_root_jobs(directory, jobs):
    """Run `jobs` in forms.C, and return its results as {file: {item: value}}."""
    (directory / "jobs.txt").write_text("".join("\t".join(job) + "\n" for job in jobs))
    results = defaultdict(dict)
    for line in run_root("root", "-l", "-b", "-q", f'{SCRIPT}("read")', cwd=directory).splitlines():
        if "\t" in line:
            name, _, text = line.partition("\t")
            file, _, item = name.partition(":")
            results[file][item] = json.loads(text)
    return results


def flatten_values(rows):
    return ak.to_numpy(ak.flatten(ak.Array(rows), axis=None)).astype(float)


def count_values_per_row(rows):
    return [flatten_values([row]).size for row in rows]


def drop_fields(rows, names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


@pytest.mark.root
def test_root_reads_and_merges_every_copy(shift_model, directory, monkeypatch):
    monkeypatch.setattr(base, "CHUNK_ENTRIES", 20)
    forms = [Form(*line.split("\t")) for line in (directory / "forms.txt").read_text().splitlines() if "\t" in line]
    assert len(forms) >= 90
    if OLD_UPROOT:
        forms = [form for form in forms if not form.file.startswith(("rn_", "big_rntuple"))]
    geant4_path = SHARED / "odd_files" / "geant4.root"
    if geant4_path.is_file():
        shutil.copy(geant4_path, directory)
        forms.append(Form(geant4_path.name, "B4", "Eabs", "Eabs"))
    energies = np.random.default_rng(0).uniform(0, 500, 4000)  # geant4.root's are outside the support of `shift_model`
    models = {"geant4.root": train_small_model({"x": energies}, {"x": 1.1 * energies}, ["x"], steps=30)}

    jobs = []
    new_names = {}  # {file: {feature: new branch}}
    is_ttree = {}
    for file in dict.fromkeys(form.file for form in forms):
        trees = list(dict.fromkeys(form.tree for form in forms if form.file == file))
        features = list(dict.fromkeys(form.feature for form in forms if form.file == file))
        copy_path = directory / f"copy_{file}"
        write_output(models.get(file, shift_model), directory / file, copy_path, features, trees)
        with uproot.open(directory / file) as root_file:
            is_ttree[file] = root_file.classname_of(trees[0]) != "ROOT::RNTuple"
        new_branches = read_output_metadata(str(copy_path))["branches"][trees[0]]
        new_names[file] = dict(zip(features, new_branches, strict=True))
        jobs += [("describe", file), ("describe", f"copy_{file}")]
        if file not in UNMERGEABLE:
            jobs += [("merge", f"sum_{file}", f"copy_{file}"), ("describe", f"sum_{file}")]
    for file, tree, feature, formula in forms:
        if is_ttree[file]:
            jobs += [("values", prefix + file, tree, formula) for prefix in ("", "copy_")]
            jobs += [("values", prefix + file, tree, new_names[file][feature]) for prefix in ("copy_", "sum_")]
    results = run_root_jobs(directory, jobs)

    for file, tree, feature, formula in forms:
        original, copy, merged = (results[prefix + file] for prefix in ("", "copy_", "sum_"))
        new_name = new_names[file][feature]
        if is_ttree[file]:
            original_values = original[f"{tree}:{formula}"]
            new_values = copy[f"{tree}:{new_name}"]
            merged_values = merged[f"{tree}:{new_name}"]
        else:
            key = f"{tree};1"
            original_values = [row[feature] for row in original[key]]
            new_values = [row[new_name] for row in copy[key]]
            merged_values = [row[new_name] for row in merged[key]] if merged else 2 * new_values
            copy = copy | {key: drop_fields(copy[key], set(new_names[file].values()))}
        assert [item for item in original if copy.get(item) != original[item]] == [], file
        assert merged_values == 2 * new_values, (file, feature)
        assert count_values_per_row(new_values[:60]) == count_values_per_row(original_values[:60])
        if file != "empty.root":
            inputs = flatten_values(original_values)
            actual = flatten_values(new_values)
            expected = FlowCorrector(models.get(file, shift_model)).correct({"x": inputs})["x"]
            assert np.allclose(actual, expected, rtol=1e-5, atol=1e-6), (file, feature)
            assert not np.allclose(actual, inputs, atol=1e-3)

    def exceeds_2gb(file):
        return (directory / file).stat().st_size > 2e9

    crossings = [(exceeds_2gb(file), exceeds_2gb(f"copy_{file}")) for file in is_ttree if "crossing" in file]
    assert (False, True) in crossings
    assert (False, False) in crossings
    assert "streamer TLeafF" in results["copy_only_packed.root"].keys() - results["only_packed.root"].keys()
    print(f"{len(forms)} forms in {len(is_ttree)} files")


@pytest.mark.root
@pytest.mark.parametrize("name", [pytest.param("rn_505", marks=requires_new_uproot), "big_early_tree"])
def test_hadd_merges_copies(shift_model, directory, tmp_path, name):
    write_output(shift_model, directory / f"{name}.root", tmp_path / "copy.root", ["v"])
    run_root("hadd", "-v", "0", "-fk", tmp_path / "sum.root", tmp_path / "copy.root", tmp_path / "copy.root")
    tree = "Events" if name == "rn_505" else "a/Events"
    copy_values, merged_values = (
        read_tree(tmp_path / file, tree, ["v_corr"]).v_corr.tolist() for file in ("copy.root", "sum.root")
    )
    assert merged_values == 2 * copy_values


@pytest.mark.root
def test_copy_check_detects_stale_pointers(shift_model, directory, tmp_path, monkeypatch):
    for module, name, feature in [(leaf_streamers, "big_early_tree", "packed"), (ttree_records, "decorated", "xs")]:
        with monkeypatch.context() as patch:
            patch.setattr(module, "relocate_pointers", lambda record, *_: bytearray(record))
            with pytest.raises(FlowmorphError, match="failed the check"):
                write_output(shift_model, directory / f"{name}.root", tmp_path / "copy.root", [feature])


def test_leaf_streamer_checksums_match_root():
    expected = {
        "O": 0x02AE48D3,
        "B": 0x0F1E4B5E,
        "S": 0x150CEECF,
        "I": 0x7E6AAE19,
        "L": 0xDE320862,
        "F": 0x3ADD9D72,
        "D": 0x118E8776,
    }
    for letter, checksum in expected.items():
        record = leaf_streamers._pack_streamer_info(f"TLeaf{letter}")
        assert objects.read_uint32(record, 6 + len(objects.pack_tnamed("TLeafF", ""))) == checksum


@pytest.mark.root
def test_ambiguous_branch_name_raises(shift_model, directory, tmp_path):
    with pytest.raises(FlowmorphError, match=r"Write 'lead.fCoordinates.fPt' or 'sub.fCoordinates.fPt'"):
        write_output(shift_model, directory / "objects.root", tmp_path / "out", ["fCoordinates.fPt"])
    with pytest.raises(FlowmorphError, match="Write 'x#1' or 'x#2'"):
        write_output(shift_model, directory / "duplicates.root", tmp_path / "out")
    write_output(
        shift_model, directory / "duplicates.root", tmp_path / "out", ["x#2", "v"]
    )  # the two branches `v` have equal values
    assert read_output_metadata(str(tmp_path / "out"))["branches"] == {"Events": ["x_2_corr", "v_corr"]}


@pytest.mark.root
def test_tree_selection_by_pattern_and_cycle(shift_model, directory, tmp_path):
    for friend in (False, True):
        result = write_output(
            shift_model, directory / "directories.root", tmp_path / "out", ["xs"], ["DF_*/O2", "DF_1/deep/O2;1"], friend
        )
        assert result.entries == 120
        arrays = [read_tree(tmp_path / "out", f"DF_{i}/deep/O2").xs_corr for i in (1, 2)]
        assert result.counts.total == sum(map(ak.count, arrays))
    with open_ntuples(str(directory / "cycles.root"), ["Events;1", "Events;2", "Events"]) as ntuples:
        assert [ntuple.entries for ntuple in ntuples] == [60, 120]
    for missing in ("Events;3", "down*"):
        with pytest.raises(FlowmorphError, match="there is no tree"):
            write_output(shift_model, directory / "cycles.root", tmp_path / "out", trees=["Events", missing])


@pytest.mark.root
def test_stored_friend_is_read_unless_indexed(shift_model, directory, tmp_path):
    with open_ntuple(str(directory / "far_friend.root")) as ntuple:
        assert arrays_equal(ntuple.read(["far.xs"], 0, 60)["far.xs"], read_tree(directory / "compression_0.root").xs)
    with pytest.raises(FlowmorphError, match="matched by an index"):
        write_output(shift_model, directory / "indexed_friend.root", tmp_path / "out")


@pytest.mark.root
@pytest.mark.parametrize("friend", [False, True])
def test_tree_without_branches_is_empty(shift_model, directory, tmp_path, friend):
    assert write_output(shift_model, directory / "no_branches.root", tmp_path / "out", friend=friend).entries == 0


@pytest.mark.root
@pytest.mark.skipif(not OLD_UPROOT, reason="this uproot reads the RNTuples of ROOT 6.40")
def test_rntuple_too_new_for_uproot_raises(shift_model, directory, tmp_path):
    with pytest.raises(FlowmorphError, match=r"RNTuple of format 1\.0\.\d.*cannot read\. Upgrade uproot"):
        write_output(shift_model, directory / "rn_505.root", tmp_path / "out", ["v"])


@pytest.mark.root
def test_damaged_rntuple_footer_reports_checksum(shift_model, directory, tmp_path):
    with uproot.open(directory / "rn_0.root") as file:
        offset = file["Events"].member("fSeekFooter") + file["Events"].member("fNBytesFooter") - 1
    damaged = bytearray((directory / "rn_0.root").read_bytes())
    damaged[offset] ^= 1
    (tmp_path / "in.root").write_bytes(damaged)
    with pytest.raises(FlowmorphError, match="fails its checksum"):
        write_output(shift_model, tmp_path / "in.root", tmp_path / "out", ["v"])


@pytest.mark.root
@requires_new_uproot
def test_rntuple_with_late_field_allows_only_friend(shift_model, directory, tmp_path):
    with pytest.raises(FlowmorphError, match="Write a friend"):
        write_output(shift_model, directory / "rn_later.root", tmp_path / "out")
    assert write_output(shift_model, directory / "rn_later.root", tmp_path / "out", friend=True).entries == 120


@pytest.mark.root
def test_unclosed_file_raises(shift_model, directory, tmp_path):
    with pytest.raises(FlowmorphError, match="was never closed"):
        write_output(shift_model, directory / "never_closed.root", tmp_path / "out")

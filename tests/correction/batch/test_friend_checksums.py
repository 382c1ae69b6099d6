"""`attach_friend` accepts only the entries that the friend was computed from."""

import json

import awkward as ak
import numpy as np
import pytest
import uproot
from support.helpers import (
    add_scale,
    arrays_equal,
    open_nanoevents,
    read_tree,
    write_parquet,
    write_rntuple,
    write_tree,
)

import flowmorph
from flowmorph import FlowCorrector, FlowmorphError, attach_friend, toy
from flowmorph.correction.batch.entry_checksums import compute_entry_checksums

INPUTS = ("r9", "sieie", "hoe", "pt", "eta")


def make_flat_events(seed):
    photons = toy.photons(2500, 0, seed=seed)
    return ak.Array({name: photons[name].astype(np.float32) for name in INPUTS})


def write_friend(model, path):
    return flowmorph.apply(model, path, path.parent / "friends", friend=True, is_data=False, progress=False).outputs[0]


@pytest.fixture(scope="module", params=[write_tree, write_rntuple, write_parquet])
def flat_friend(request, model, tmp_path_factory):
    path, events = tmp_path_factory.mktemp("flat") / "input", make_flat_events(3)
    request.param(path, {name: events[name] for name in INPUTS})
    return write_friend(model, path)


@pytest.fixture(scope="module")
def nano_friend(model, toy_files, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("friends")
    return flowmorph.apply(model, toy_files / "mc.root", output_directory, friend=True, progress=False).outputs[0]


@pytest.mark.parametrize(("start", "stop"), [(0, 2500), (997, 1003), (2499, 2500), (40, 40)])
def test_attach_friend_accepts_any_entry_range(model, flat_friend, start, stop):
    events = make_flat_events(3)[start:stop]
    assert arrays_equal(
        attach_friend(events, flat_friend, entry_start=start).r9_corr, FlowCorrector(model).correct(events)["r9"]
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda _: make_flat_events(4),
        lambda events: events[events.pt > 35],
        lambda events: events[1:],
        lambda events: events[[1, 0, *range(2, 2500)]],
        lambda events: ak.with_field(events, events.pt * 1.01, "pt"),
        lambda events: ak.concatenate([events, events[:1]]),
    ],
    ids=["other file", "selection", "offset", "swap", "varied condition", "longer"],
)
def test_attach_friend_raises_for_other_entries(flat_friend, change):
    with pytest.raises(FlowmorphError, match="has other events"):
        attach_friend(change(make_flat_events(3)), flat_friend)


def test_attach_friend_needs_features_but_not_conditions(flat_friend):
    events = make_flat_events(3)
    assert "hoe_corr" in attach_friend(ak.values_astype(events[["r9", "sieie", "hoe"]], float), flat_friend).fields
    with pytest.raises(FlowmorphError, match=r"lack the uncorrected branches \['hoe'\]"):
        attach_friend(ak.without_field(events, "hoe"), flat_friend)


@pytest.mark.parametrize(
    "change",
    [
        lambda photons: photons[ak.argsort(photons.r9)],
        lambda photons: photons[photons.pt > 35],
        lambda photons: photons.mask[photons.pt > 35],
    ],
    ids=["sorted", "selected", "masked"],
)
def test_attach_friend_raises_for_other_objects(nano_friend, toy_files, change):
    events = open_nanoevents(toy_files / "mc.root")
    with pytest.raises(FlowmorphError, match=r"has other events or objects: Photon_hoe, .* differ in"):
        attach_friend(ak.with_field(events, change(events.Photon), "Photon"), nano_friend)


def test_attach_friend_raises_without_checksums(nano_friend, toy_files, tmp_path):
    """The friend has the branches and metadata that flowmorph 0.2.0 wrote."""
    friend = read_tree(nano_friend)
    with uproot.open(nano_friend) as file:
        metadata, uuid = json.loads(file["flowmorph"]), file.file.uuid
    del metadata["checksums"]
    with uproot.recreate(tmp_path / "old.root", uuid_function=lambda: uuid) as file:
        branches = {name: friend[name] for name in ("event", "Photon_r9_corr")}
        file.mktree("Events", {name: values.type.content for name, values in branches.items()}).extend(branches)
        file["flowmorph"] = json.dumps(metadata)
    with pytest.raises(FlowmorphError, match=r"no checksums.*apply --friend"):
        attach_friend(open_nanoevents(toy_files / "mc.root"), tmp_path / "old.root")


def test_systematic_of_condition_raises_after_attach_friend(nano_friend, toy_files):
    photons = attach_friend(open_nanoevents(toy_files / "mc.root"), nano_friend).Photon
    with pytest.raises(FlowmorphError, match=r"varies 'pt'.*friend"):
        add_scale(photons)


def test_entry_checksums_are_frozen_and_independent_of_layout():
    lists = ak.Array([[1.5, 2.5], [], [0.0], [np.nan, 3.0], [2.5, 1.5]])
    assert compute_entry_checksums([lists]).tolist() == [50, 0, 125, 253, 214]
    equivalent = ak.Array([[9.0], [1.5, 2.5], None, [-0.0], [None, 3], [2.5, 1.5]])[1:]
    assert np.array_equal(compute_entry_checksums([equivalent]), compute_entry_checksums([lists]))

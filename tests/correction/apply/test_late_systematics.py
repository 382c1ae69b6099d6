"""A systematic that is added after the step is corrected at its varied values, or raises an error."""

import copy
import subprocess
import sys

import awkward as ak
import cloudpickle
import pytest
from support.helpers import add_scale, arrays_equal, open_nanoevents

from flowmorph import FlowCorrector, FlowmorphError

MISSING_CALLBACK = "varies 'pt', an input of the correction"


@pytest.fixture
def events(toy_files):
    return open_nanoevents(toy_files / "mc.root")


@pytest.fixture(params=[False, True], ids=["added", "replaced"])
def corrector(request, model):
    return FlowCorrector(model, replace=request.param)


def assign_photons(events, photons):
    events["Photon"] = photons
    return events


@pytest.mark.parametrize(
    "select",
    [lambda photons: photons, lambda photons: photons[photons.pt > 35], ak.flatten, copy.copy, ak.to_packed],
)
def test_systematic_raises_after_assignment(corrector, events, select):
    with pytest.raises(FlowmorphError, match=MISSING_CALLBACK):
        add_scale(select(assign_photons(events, corrector(events).Photon).Photon))


def test_systematic_raises_after_assignment_of_bare_collection(corrector, events):
    with pytest.raises(FlowmorphError, match=MISSING_CALLBACK):
        add_scale(assign_photons(events, corrector(events.Photon)).Photon)


def test_systematic_raises_if_events_have_callback_of_other_step(model, events):
    other_photons = FlowCorrector(model, apply_to="pt > 50")(events).Photon
    with pytest.raises(FlowmorphError, match=MISSING_CALLBACK):
        add_scale(assign_photons(FlowCorrector(model)(events), other_photons).Photon)


def test_event_systematic_raises_after_assignment(model, events):
    events["scale"] = events.Rho.fixedGridRhoFastjetAll * 2
    corrector = FlowCorrector(model, name_map={"pt": "scale"})
    with pytest.raises(FlowmorphError, match="varies 'scale'"):
        add_scale(assign_photons(events, corrector(events).Photon), "scale")


def test_systematic_of_other_field_works_after_assignment(corrector, events):
    photons = add_scale(assign_photons(events, corrector(events).Photon).Photon, "mass")
    assert arrays_equal(photons.systematics.scale.up.r9_corr, photons.r9_corr)


def test_systematic_of_uncorrected_events_is_unchanged_by_step(corrector, events):
    field_names = events.Photon.fields
    corrector(events)
    assert add_scale(events.Photon).systematics.scale.up.fields == field_names


@pytest.mark.parametrize(
    "get_photons",
    [
        lambda events, corrected: ak.with_field(events, corrected.Photon, "Photon").Photon,
        lambda _, corrected: ak.with_field(corrected.Photon, 1, "extra"),
        lambda _, corrected: copy.copy(corrected).Photon,
        lambda _, corrected: ak.to_packed(corrected.Photon),
        lambda _, corrected: ak.concatenate([corrected.Photon[:100], corrected.Photon[100:]]),
    ],
    ids=["with_field", "extra field", "copy", "packed", "concatenated"],
)
def test_systematic_is_corrected_at_varied_pt(corrector, events, get_photons):
    photons = add_scale(get_photons(events, corrector(events)))
    expected = corrector(ak.with_field(events, events.Photon.pt * 1.25, ("Photon", "pt"))).Photon.r9_corr
    assert arrays_equal(photons.systematics.scale.up.r9_corr, expected)
    assert not arrays_equal(photons.r9_corr, expected)


def test_systematic_raises_if_input_changed_after_step(corrector, events):
    photons = corrector(events).Photon
    with pytest.raises(FlowmorphError, match=r"Photon\.pt.* has changed"):
        add_scale(ak.with_field(photons, photons.pt * 1.1, "pt"))


@pytest.mark.slow
def test_systematic_raises_after_unpickling_in_new_process(model, events):
    photons = assign_photons(events, FlowCorrector(model)(events).Photon).Photon
    program = "import pickle, sys; pickle.load(sys.stdin.buffer).add_systematic('s', 'UpDownSystematic', 'pt', abs)"
    result = subprocess.run(
        [sys.executable, "-c", program], input=cloudpickle.dumps(photons), capture_output=True, check=False
    )
    assert MISSING_CALLBACK in result.stderr.decode()

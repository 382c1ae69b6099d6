"""Each variation of a coffea systematic is corrected at its varied inputs, with the nominal random numbers."""

import awkward as ak
import pytest
from support.helpers import PHOTON_ANALYSIS, add_scale, arrays_equal, open_nanoevents

from flowmorph import FlowCorrector

before_or_after_step = pytest.mark.parametrize("is_after_step", [False, True], ids=["before", "after"])


@pytest.fixture
def events(toy_files):
    return open_nanoevents(toy_files / "mc.root")


@pytest.fixture(params=[False, True], ids=["added", "replaced"])
def corrector(request, era_models):
    """Barrel and endcap models that depend on the event's pileup density."""
    return FlowCorrector.from_file(str(era_models).format(era=2022), replace=request.param)


@pytest.mark.slow
@pytest.mark.parametrize("order", ["before", "after", "after a selection"])
def test_variation_is_corrected_at_varied_pt(corrector, events, order):
    def select_photons(photons):
        return photons[photons.pt > 35][::-2] if order == "after a selection" else photons

    if order == "before":
        photons = corrector(ak.with_field(events, add_scale(events.Photon), "Photon")).Photon
    else:
        photons = add_scale(select_photons(corrector(events).Photon))
    for side, factor in (("up", 1.25), ("down", 0.75)):
        varied = corrector(ak.with_field(events, events.Photon.pt * factor, ("Photon", "pt"))).Photon
        expected = select_photons(ak.with_field(varied, events.Photon.pt, "pt"))  # selected by the nominal pT
        actual = photons.systematics.scale[side]
        assert arrays_equal(actual.pt, photons.pt * factor)
        assert not arrays_equal(actual.r9_corr, photons.r9_corr)
        for name in set(expected.fields) - {"pt"}:
            assert arrays_equal(actual[name], expected[name]), name


@before_or_after_step
def test_variation_of_seed_column_keeps_random_numbers(model, events, is_after_step):
    """The model does not depend on phi, which only seeds the random numbers."""
    corrector = FlowCorrector(model)
    if is_after_step:
        varied = add_scale(corrector(events).Photon, "phi")
        nominal = corrector(events).Photon
    else:
        varied = corrector(add_scale(events.Photon, "phi"))
        nominal = corrector(events.Photon)
    assert arrays_equal(varied.systematics.scale.up.hoe_corr, nominal.hoe_corr)


@pytest.mark.slow
@before_or_after_step
def test_event_level_variation_is_corrected(corrector, events, is_after_step):
    events = ak.with_field(events, events.Rho.fixedGridRhoFastjetAll, "rho")
    name_map = {PHOTON_ANALYSIS["conditions"][-1]: "rho"}
    corrector = FlowCorrector(corrector.model, replace=corrector.replace, name_map=name_map)
    actual = add_scale(corrector(events), "rho") if is_after_step else corrector(add_scale(events[:], "rho"))
    expected = corrector(ak.with_field(events, events.rho * 1.25, "rho")).Photon.r9_corr
    assert arrays_equal(actual.systematics.scale.up.Photon.r9_corr, expected)
    assert not arrays_equal(actual.Photon.r9_corr, expected)


@pytest.mark.slow
def test_systematic_option_provides_model_variations(corrector, events):
    corrector = FlowCorrector(corrector.model, replace=corrector.replace, systematic="showers")
    photons = add_scale(corrector(events).Photon[events.Photon.pt > 35])
    assert photons.systematics.fields == ["showers", "scale"]
    for side, suffix in (("up", "Up"), ("down", "Down")):
        varied = photons.systematics.showers[side]
        assert arrays_equal(varied.r9_corr, photons[f"r9_corr{suffix}"])
        assert arrays_equal(varied.r9, varied.r9_corr if corrector.replace else photons.r9)
        assert arrays_equal(varied.px, photons.px)


@pytest.mark.slow
@before_or_after_step
def test_variation_of_consecutive_steps_equals_single_step(corrector, events, is_after_step):
    barrel_step = FlowCorrector(corrector.model["barrel"], replace=corrector.replace)
    endcap_step = FlowCorrector(corrector.model["endcap"], replace=corrector.replace)
    if is_after_step:
        actual = add_scale(endcap_step(barrel_step(events)[100:]).Photon)
    else:
        actual = endcap_step(barrel_step(ak.with_field(events, add_scale(events.Photon), "Photon"))[100:]).Photon
    expected = add_scale(corrector(events).Photon[100:])
    assert arrays_equal(actual.systematics.scale.up, expected.systematics.scale.up)


@pytest.mark.slow
def test_variations_in_jet_factory_layout_are_corrected(corrector, events):
    variations = {
        "up": ak.with_field(events.Photon, events.Photon.pt * 1.1, "pt"),
        "down": ak.with_field(events.Photon, events.Photon.pt * 0.9, "pt"),
    }
    actual = corrector(ak.with_field(events, ak.zip(variations, depth_limit=2), ("Photon", "JES_jes"))).Photon.JES_jes
    for side, photons in variations.items():
        assert arrays_equal(actual[side], corrector(ak.with_field(events, photons, "Photon")).Photon)

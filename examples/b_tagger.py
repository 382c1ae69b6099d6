"""Correct a b-tagger's three scores, which sum to 1, with one model for each true flavour."""

import numpy as np

import flowmorph

rng = np.random.default_rng(1)
FLAVOURS = [5, 4, 0]  # b, c and light
SCORES = ["probB", "probC", "probL"]


def generate_jets(count, flavour_fractions, *, is_data):
    """Generate toy jets with these fractions of FLAVOURS. The tagger separates them less well in data."""
    flavour_indices = rng.choice(3, count, p=flavour_fractions)
    pt = 30 + rng.exponential(50, count)
    separation = np.log(pt) / 2 - (0.5 if is_data else 0)
    odds = np.exp(rng.normal(np.eye(3)[flavour_indices] * separation[:, None]))
    scores = odds / odds.sum(axis=1, keepdims=True)
    return dict(zip(SCORES, scores.T, strict=True)) | {"pt": pt, "hadronFlavour": np.take(FLAVOURS, flavour_indices)}


models = []
for flavour, fractions in zip(FLAVOURS, 0.03 + 0.91 * np.eye(3), strict=True):  # control regions with 94% purity
    mc = generate_jets(10_000, fractions, is_data=False)
    data = generate_jets(10_000, fractions, is_data=True)
    del data["hadronFlavour"]
    config = {
        "mc": {"cut": f"hadronFlavour == {flavour}"},
        # The other flavours are subtracted. The weight scales their simulation to the data's luminosity.
        "data": [{}, {"cut": f"hadronFlavour != {flavour}", "weight": -1}],
        "apply_to": f"hadronFlavour == {flavour}",
        "features": SCORES,
        "conditions": ["log(pt)"],
        "fits": 1,  # this and `steps` shorten the example's training
        "steps": 200,
    }
    models.append(flowmorph.train(config, mc=mc, data=[data, mc]))

signal = generate_jets(60_000, [0.4, 0.3, 0.3], is_data=False)
truth = generate_jets(60_000, [0.4, 0.3, 0.3], is_data=True)
corrected = signal | flowmorph.FlowCorrector(models).correct(signal)

score_sums = sum(corrected[name] for name in SCORES)
print(f"the corrected scores sum to 1 within {abs(score_sums - 1).max():.0e}")
for name, sample in (("simulation", signal), ("corrected", corrected), ("truth", truth)):
    is_tagged = sample["probB"] > 0.5
    efficiencies = [is_tagged[sample["hadronFlavour"] == flavour].mean() for flavour in reversed(FLAVOURS)]
    print(f"{name:>10}: probB > 0.5 for light, c and b jets", *(f"{efficiency:.3f}" for efficiency in efficiencies))

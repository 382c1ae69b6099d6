"""Put the correction's statistical uncertainty into a pyhf fit, as a few nuisance parameters."""

import hist
import numpy as np
import pyhf

import flowmorph
from flowmorph import toy

config = {"features": ["ecalIso"], "conditions": ["rho"], "replicas": 10, "steps": 200}
control_samples = {"mc": toy.photons(3000, data=0, seed=1), "data": toy.photons(3000, data=1, seed=2)}
flow = flowmorph.FlowCorrector(flowmorph.train(config, **control_samples), replicas=True)

observed = toy.photons(20_000, data=1, seed=3)
conditions = toy.conditions(np.random.default_rng(4), 400_000, 1)
corrected = flow.correct(toy.photons(400_000, data=0, seed=5, given=conditions))


def fill_histogram(isolation, weight):
    """Fill the objects with isolation < 3. The correction then changes the yield as well as the shape."""
    return hist.Hist.new.Var([0, 0.01, 1, 2, 3], flow=False).Weight().fill(isolation, weight=weight)


nominal, *replicas = (fill_histogram(values, 20_000 / 400_000) for values in corrected.values())
templates = flowmorph.nuisance_templates(nominal, replicas)

modifiers = [
    {
        "name": f"flowmorph_{index}",
        "type": "histosys",
        "data": {"hi_data": up.values().tolist(), "lo_data": down.values().tolist()},
    }
    for index, (up, down) in enumerate(templates)
]
signal_strength = {"name": "mu", "type": "normfactor", "data": None}
sample = {"name": "photons", "data": nominal.values().tolist(), "modifiers": [signal_strength, *modifiers]}
model = pyhf.Model({"channels": [{"name": "isolated", "samples": [sample]}]}, poi_name="mu")
counts = fill_histogram(observed["ecalIso"], 1).values().tolist()
fitted = pyhf.infer.mle.fit(counts + model.config.auxdata, model)

print(f"{len(replicas)} replicas give {len(templates)} nuisance parameters")
for name in model.config.par_order:
    print(f"{name}: {fitted[model.config.par_slice(name)][0]:.3f}")

"""Train on arrays in memory, and correct other arrays."""

import numpy as np

import flowmorph
from flowmorph import toy

config = {"features": ["r9", "ecalIso"], "conditions": ["pt", "eta", "rho"]}
model = flowmorph.train(config, mc=toy.photons(20_000, data=0, seed=1), data=toy.photons(20_000, data=1, seed=2))

data = toy.photons(100_000, data=1, seed=3)
simulation = toy.photons(100_000, data=0, seed=4, given=data)  # at the data's conditions
corrected = flowmorph.FlowCorrector(model).correct(simulation)

for name, sample in (("simulation", simulation), ("corrected", corrected), ("data", data)):
    zero_fraction = np.mean(sample["ecalIso"] == 0)
    print(f"{name:>10}: mean r9 {sample['r9'].mean():.4f}, fraction with ecalIso = 0 {zero_fraction:.3f}")

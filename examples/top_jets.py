"""Generate top jets at a chosen mass, and get their constituents as four-momenta."""

import awkward as ak
import numpy as np

from flowmorph import JetGenerator

# Whole AK8 jets, with particle types.
ak8 = JetGenerator.from_file("ak8")
fat_jets = ak8.constituents(pt=[300.0, 600.0, 1500.0], eta=0.5, phi=2.0, label="top", mass=172.5, seed=1)
charged_counts = ak.sum(fat_jets.charge != 0, axis=1)
print(f"particles of three whole top jets: {ak.num(fat_jets).tolist()}, charged: {charged_counts.tolist()}")

# The 30 leading particles as a padded array, as in JetNet. The last column is the mask.
generator = JetGenerator.from_file("top")
jets = generator.generate(1000, seed=1, relative_constituent_mass=0.15)
print(f"particles per jet: {jets[..., -1].sum(axis=1).mean():.1f}")
print(f"mean log likelihood: {generator.log_likelihood(jets).mean():.0f}")

constituents = generator.constituents(pt=np.full(1000, 1000.0), eta=0.5, phi=2.0, seed=1)
mass = ak.sum(ak.drop_none(constituents), axis=1).mass  # a jet outside the trained pT range would be None
print(f"median mass of the leading constituents at 1 TeV: {np.median(mass):.0f} GeV")

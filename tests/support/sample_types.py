"""Small flat ntuples with the branches that distinguish real data from simulation."""

import numpy as np

NANOAOD_DATA = {"run": 380_000, "luminosityBlock": 7}
NANOAOD_SIMULATION = {"run": 1, "luminosityBlock": 7, "genWeight": np.float32(1)}
RUN_DEPENDENT_SIMULATION = NANOAOD_SIMULATION | {"run": 380_000}

ROW_COUNT = 200


def make_branches(seed, **extra_branches):
    """Return the inputs of the `shift_model` fixture, with `extra_branches` broadcast to `ROW_COUNT` rows."""
    rng = np.random.default_rng(seed)
    branches = {
        "r9": rng.uniform(0.4, 0.6, ROW_COUNT),
        "pt": rng.uniform(25, 95, ROW_COUNT),
        "event": np.arange(ROW_COUNT) + 10_000 * seed,
    }
    return branches | {name: np.full(ROW_COUNT, value) for name, value in extra_branches.items()}


def make_training_branches(is_data):
    """Return a training sample of the `shift_model` fixture. Only the simulation has the branch `weight`."""
    rng = np.random.default_rng(int(is_data))
    mean = 0.6 if is_data else 0.5
    branches = {"r9": rng.normal(mean, 0.1, 3000), "pt": rng.uniform(20, 100, 3000)}
    return branches if is_data else branches | {"weight": np.ones(3000)}

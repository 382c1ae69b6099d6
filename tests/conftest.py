import logging

import pytest
from hypothesis import settings
from support.helpers import PHOTON_ANALYSIS, train_small_model
from support.paths import SHARED

from flowmorph import toy
from flowmorph.demo import write_toy_nanoaod

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=2000)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def samples():
    if not SHARED.is_dir():
        pytest.skip("the sample files are absent")
    return SHARED


@pytest.fixture(scope="session")
def ntuples(samples):
    return samples / "ntuples"


@pytest.fixture(scope="session")
def model():
    """Photons, with inputs that every NanoAOD has."""
    return train_small_model(
        toy.photons(8000, 0, seed=1),
        toy.photons(8000, 2, seed=2),
        ["r9", "sieie", "hoe"],
        ["pt", "eta"],
        collection="Photon",
    )


@pytest.fixture(scope="session")
def model_file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "photons.safetensors"
    model.save(path)
    return path


@pytest.fixture(scope="session")
def toy_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("toy")
    for seed, name in enumerate(("mc", "data")):
        write_toy_nanoaod(directory / f"{name}.root", 3000, data=name == "data", seed=seed)
    return directory


@pytest.fixture(scope="session")
def era_models(tmp_path_factory):
    """The path template of two files, each with a barrel and an endcap model."""
    pattern = tmp_path_factory.mktemp("eras") / "photons_{era}.safetensors"
    for era, mismodelling in ((2022, 2), (2023, 4)):
        mc, data = (toy.photons(8000, strength, seed=strength) for strength in (0, mismodelling))
        mc, data = (sample | {PHOTON_ANALYSIS["conditions"][-1]: sample["rho"]} for sample in (mc, data))
        train_small_model(mc, data, steps=100, **PHOTON_ANALYSIS).save(str(pattern).format(era=era))
    return pattern


@pytest.fixture
def era_fileset(toy_files):
    datasets = {"dy2022": ("mc", 2022), "dy2023": ("mc", 2023), "data": ("data", 2023)}
    return {
        name: {"files": {str(toy_files / f"{file}.root"): "Events"}, "metadata": {"era": era}}
        for name, (file, era) in datasets.items()
    }


@pytest.fixture(autouse=True)
def _restore_log_level():
    """`cli.main` sets the level of the package's logger, which would hide records from later tests."""
    logger = logging.getLogger("flowmorph")
    level = logger.level
    yield
    logger.setLevel(level)

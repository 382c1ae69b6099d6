import pytest
from support.helpers import write_tree
from support.sample_types import make_training_branches

import flowmorph


@pytest.fixture(scope="session")
def shift_model(tmp_path_factory):
    """The file of a model that adds 0.1 to r9."""
    directory = tmp_path_factory.mktemp("shift")
    config = {
        "mc": write_tree(directory / "mc.root", make_training_branches(is_data=False)),
        "data": write_tree(directory / "data.root", make_training_branches(is_data=True)),
        "features": "r9",
        "conditions": "pt",
        "steps": 10,
        "fits": 1,
    }
    path = directory / "shift.safetensors"
    flowmorph.train(config, progress=False).save(path)
    return path

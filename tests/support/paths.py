"""Directories of the checkout."""

import os
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
FROZEN = REPOSITORY / "tests" / "frozen"
SHARED = Path(os.environ.get("FLOWMORPH_SAMPLES", REPOSITORY.parent / "shared" / "data"))
ROOT_SCRIPTS = Path(__file__).with_name("root_scripts")

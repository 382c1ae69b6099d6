import os
import shutil
import subprocess
from pathlib import Path

import pytest


def run_root(program, *arguments, cwd=None):
    """Run `program` of the ROOT installation and return its stdout. Fail if it writes to stderr; skip without ROOT."""
    root_executable = shutil.which("root", path=os.environ.get("FLOWMORPH_ROOT_BIN"))
    if root_executable is None:
        pytest.skip("ROOT is not installed")
    bin_directory = Path(root_executable).parent
    environment = os.environ | {"PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}"}
    command = [bin_directory / program, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=False, env=environment, cwd=cwd)
    error_lines = [
        line for line in process.stderr.splitlines() if not line.endswith("Merging RNTuples is experimental")
    ]
    assert (process.returncode, error_lines) == (0, []), "\n".join(error_lines[:40])
    return process.stdout

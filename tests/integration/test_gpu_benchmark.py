"""The GPU benchmark, in its CPU rehearsal mode."""

import json
import subprocess
import sys
from itertools import product

import pytest
from support.paths import REPOSITORY


@pytest.mark.slow
@pytest.mark.gpu
def test_gpu_benchmark_rehearsal_agrees_with_cpu(tmp_path):
    output_path = tmp_path / "gpu.json"
    subprocess.run([sys.executable, REPOSITORY / "benchmarks" / "gpu.py", "--rehearse", "-o", output_path], check=True)
    report = json.loads(output_path.read_text())

    assert report["training"]["passed"]
    assert report["training"]["loss"] == pytest.approx(report["one core"]["loss"], abs=0.05)
    for job, engine in product(("photons", "jets"), ("fused", "torch")):
        assert report[f"{job} {engine}"]["passed"]
        assert report[f"{job} {engine}"]["per second"] > 0
    for engine in ("fused", "torch"):
        assert report[f"photons {engine}"]["on the GPU"] == 0
        assert report[f"photons {engine}"]["fraction of rows over 1e-4 sigma from the CPU's"] < 5e-3
        assert report[f"jets {engine}"]["fraction of jets equal to the CPU's"] > 0.9

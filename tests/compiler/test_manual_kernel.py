"""The example in the manual's section "Writing a kernel" runs."""

import importlib
import re

import numpy as np
from support.paths import REPOSITORY

from flowmorph.compiler.simd.program import Program, pack_dense_weights
from flowmorph.engines.cpu import CpuEngine


def test_manual_kernel_equals_numpy(tmp_path, monkeypatch):
    page = (REPOSITORY / "docs" / "architecture.md").read_text("utf-8")
    (source,) = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    (tmp_path / "example_kernel.py").write_text(source, "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    rng = np.random.default_rng(0)
    weight, bias, inputs = (rng.normal(size=shape).astype(np.float32) for shape in ((1, 3), 1, (3, 50)))
    plan = importlib.import_module("example_kernel").Plan(pack_dense_weights(weight, bias))
    actual = CpuEngine(Program("example_kernel", plan, scratch=[3, 1], outputs=1))(inputs, inputs[:0])
    np.testing.assert_allclose(actual, np.maximum(weight @ inputs + bias, 0), atol=1e-6)

"""Independent implementations for the jet tests and benchmarks: the jetnet package, and unmodified normflows."""

from __future__ import annotations

import contextlib
import io
import sys
import warnings
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import scipy.linalg
import scipy.spatial
import torch
from normflows.flows.neural_spline.coupling import PiecewiseRationalQuadraticCoupling
from normflows.nets.resnet import ResidualNet
from ot.lp.emd_wrap import check_result, emd_c

from flowmorph import JetModel

AUTHORS_SIZES = {"couplings": 16, "blocks": 5, "hidden": 113, "bins": 5}  # Käch et al.'s CCNF(m,n) for top jets


def import_jetnet_metrics() -> ModuleType:
    """Import jetnet's `gen_metrics`, with substitutes for three dependencies that fail in a current environment.

    POT replaces a `wasserstein` that was built for NumPy 1. A dense neighbour search replaces `torch_cluster`, which
    takes 20 minutes to build. SciPy's `sqrtm` is called without the argument `disp`, which SciPy is removing.
    """
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        try:
            import wasserstein  # noqa: F401
        except ImportError:
            sys.modules["wasserstein"] = MagicMock()
        import torch_geometric.nn  # noqa: F401 (imported first, so that it does not find the substitute below)

        sys.modules.setdefault("torch_cluster", SimpleNamespace(knn_graph=_build_knn_graph))
        import energyflow
        from jetnet.evaluation import gen_metrics

    if isinstance(sys.modules["wasserstein"], MagicMock):
        energyflow.emd._cdist = lambda first, second, *_: scipy.spatial.distance.cdist(first, second)
        energyflow.emd._emd_c = lambda *arguments: emd_c(*arguments, 1)
        energyflow.emd.check_result = check_result
        gen_metrics.emds = lambda first, second: energyflow.emd.emds_pot(first, second, n_jobs=1)
    gen_metrics.linalg = SimpleNamespace(sqrtm=lambda matrix, disp: (scipy.linalg.sqrtm(matrix), None))
    return gen_metrics


def _build_knn_graph(x: torch.Tensor, k: int, batch: torch.Tensor) -> torch.Tensor:
    """Implement `torch_cluster.knn_graph` for graphs that all have the same number of nodes."""
    jets = x.detach().reshape(int(batch[-1]) + 1, -1, x.shape[1]).double()
    distances = torch.cdist(jets, jets) + torch.diag(torch.full(jets.shape[1:2], torch.inf))
    nodes = torch.arange(len(x)).view(len(jets), -1, 1)
    neighbours = distances.topk(k, largest=False).indices + nodes[:, :1]
    return torch.stack([neighbours.flatten(), nodes.expand_as(neighbours).flatten()])


class NormflowsReference:
    """The weights of a coupling model, loaded into unmodified normflows layers."""

    def __init__(self, model: JetModel, device: str = "cpu") -> None:
        header = model.header
        self.header = header
        self.device = device
        self.arrays = {name: torch.tensor(array, device=device) for name, array in model.arrays.items()}

        def make_network(input_count: int, output_count: int) -> ResidualNet:
            return ResidualNet(input_count, output_count, header.hidden, header.conditions or None, header.blocks)

        self.layers = torch.nn.ModuleList(
            PiecewiseRationalQuadraticCoupling(mask.cpu(), make_network, header.bins, "linear", header.tail_bound)
            for mask in self.arrays["masks"]
        ).to(device)
        for name, parameter in self.layers.named_parameters():
            parameter.data = self.arrays[name]

    @torch.inference_mode()
    def sample(self, conditions: np.ndarray, latent: torch.Tensor) -> np.ndarray:
        """Map `latent` with shape `(n_jets, 3 * n_slots)` to `(n_jets, n_slots, 3)`, without dropping any particle."""
        context = None
        if self.header.conditions:
            mean, std = self.arrays["condition_moments"]
            standardised = (torch.tensor(conditions[:2].T, device=self.device) - mean) / std
            context = standardised[:, : self.header.conditions]
        for layer in reversed(self.layers):
            latent, _ = layer.inverse(latent, context)
        mean, std = self.arrays["slot_moments"]
        return (latent * std + mean).unflatten(1, (-1, 3)).cpu().numpy()

    def draw(self, conditions: np.ndarray) -> np.ndarray:
        """Call `sample` with a standard normal latent, for `conditions` with shape `(3, n_jets)`."""
        latent = torch.randn(conditions.shape[1], 3 * self.header.particles, device=self.device)
        return self.sample(conditions, latent)

"""SOAP (Vyas et al., arXiv:2409.11321): AdamW in the eigenbases of each weight matrix's gradients.

For a matrix W with gradient G, let L and R be the eigenvectors of the moving averages of the Gram matrices G G^T and
G^T G. Adam's moments m and v are those of L^T G R, and the update is W -= learning_rate L (m / sqrt(v)) R^T.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import cast

import torch
from torch import Tensor

from flowmorph.nn.cuda_graph import GraphedMethod

BETA1, BETA2 = 0.95, 0.99  # Adam's decay rates. BETA2 also averages the Gram matrices.
BASIS_UPDATE_INTERVAL = 25  # steps between two eigendecompositions
EARLY_BASIS_UPDATES = (2, 5, 10)  # further steps with one, while the Gram matrices change quickly
MAX_BASIS_SIZE = 256  # a longer axis is not rotated


class Soap:
    """The SOAP optimizer, which updates each group of weights as one batch of matrices.

    Args:
        groups: The weights to optimize. The weights of a group have the same shape, and are stacked on a new axis.
        weight_decays: Pairs of a decoupled weight decay coefficient and the weights to which it applies.
        concatenate: Whether the weights already have the shape (n_matrices, n_outputs, n_inputs). Those of a group,
            such as a layer's weights and biases, are then concatenated along the last axis.
        damping: For each group, the fraction of a matrix's mean second moment that is added to each of its second
            moments. This slows the directions with small gradients. Defaults to no damping.
    """

    def __init__(
        self,
        groups: Iterable[Sequence[Tensor]],
        weight_decays: Iterable[tuple[float, Iterable[Tensor]]] = (),
        *,
        concatenate: bool = False,
        damping: Sequence[float] | None = None,
    ) -> None:
        groups = list(groups)
        if damping is None:
            damping = [0.0] * len(groups)
        self._groups = [
            _WeightGroup(weights, group_damping, concatenate=concatenate)
            for weights, group_damping in zip(groups, damping, strict=True)
        ]
        self._weight_decays = [(coefficient, list(weights)) for coefficient, weights in weight_decays]
        self.device = self._groups[0].gradient.device
        self._graphed_gram_update = GraphedMethod(self._update_gram_matrices, self.device)
        self._graphed_weight_update = GraphedMethod(self._update_weights, self.device)

    @property
    def state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint must store and restore in place, by their keys in the file."""
        state = {}
        for index, group in enumerate(self._groups):
            state[f"{index}.mean"] = group.first_moment
            state[f"{index}.square"] = group.second_moment
            for axis in group.bases:
                state[f"{index}.basis{axis}"] = group.bases[axis]
                state[f"{index}.gram{axis}"] = group.gram_matrices[axis]
        return state

    @torch.no_grad()
    def load_gradients(self) -> None:
        """Copy each weight's `grad` into the buffers that `step` reads, with zeros for non-finite values.

        Each CUDA graph has `grad` tensors of its own, so this belongs in the graph that computes them.
        """
        for group in self._groups:
            gradients = group.stack([cast(Tensor, weight.grad) for weight in group.weights])
            torch.nan_to_num(gradients, nan=0, posinf=0, neginf=0, out=group.gradient)

    @torch.no_grad()
    def step(self, step_index: int, learning_rate: float) -> None:
        """Update the weights from the loaded gradients.

        Args:
            step_index: The number of earlier steps.
            learning_rate: The learning rate of this step.
        """
        self._graphed_gram_update()
        if step_index % BASIS_UPDATE_INTERVAL == 0 or step_index in EARLY_BASIS_UPDATES:
            for group in self._groups:
                group.update_bases()  # synchronises with the host, so it cannot be part of a graph
        bias_correction = (1 - BETA2 ** (step_index + 1)) ** 0.5 / (1 - BETA1 ** (step_index + 1))
        factors = [learning_rate * bias_correction]
        factors += [1 - learning_rate * coefficient for coefficient, _ in self._weight_decays]
        # A graph would freeze Python numbers, so the factors are passed as tensors.
        self._graphed_weight_update(*(self._groups[0].gradient.new_full((), factor) for factor in factors))

    def _update_gram_matrices(self) -> None:
        for group in self._groups:
            for axis, gram_matrix in group.gram_matrices.items():
                gradient = group.gradient.transpose(1, axis)
                gram_matrix.baddbmm_(gradient, gradient.mT, beta=BETA2, alpha=1 - BETA2)

    def _update_weights(self, step_size: Tensor, *decay_factors: Tensor) -> None:
        for (_, weights), decay_factor in zip(self._weight_decays, decay_factors, strict=True):
            for weight in weights:
                weight.mul_(decay_factor)
        for group in self._groups:
            group.update_weights(step_size)


class _WeightGroup:
    """The optimizer's state for a batch of matrices (n_matrices, n_rows, n_columns), or of vectors."""

    def __init__(self, weights: Sequence[Tensor], damping: float, *, concatenate: bool) -> None:
        self.weights = weights
        self._damping = damping
        self._concatenate = concatenate
        self.gradient = torch.zeros_like(self.stack(weights))
        self.first_moment = torch.zeros_like(self.gradient)
        self.second_moment = torch.zeros_like(self.gradient)
        self.bases: dict[int, Tensor] = {}  # by axis
        self.gram_matrices: dict[int, Tensor] = {}
        for axis in (1, 2):
            if self.gradient.ndim == 3 and self.gradient.shape[axis] <= MAX_BASIS_SIZE:
                identity = torch.eye(self.gradient.shape[axis], device=self.gradient.device)
                self.bases[axis] = identity.repeat(len(self.gradient), 1, 1)
                self.gram_matrices[axis] = 1e-20 * self.bases[axis]

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        """Join one tensor for each weight into a batch."""
        if self._concatenate:
            return torch.cat(list(tensors), dim=2)
        return torch.stack(list(tensors))

    def _unstack(self, batch: Tensor) -> Sequence[Tensor]:
        if self._concatenate:
            return batch.split([weight.shape[2] for weight in self.weights], dim=2)  # type: ignore[no-any-return]
        return batch.unbind()

    def update_weights(self, step_size: Tensor) -> None:
        """Take an Adam step in the eigenbases."""
        gradient = self.gradient
        for axis, basis in self.bases.items():
            gradient = _rotate(gradient, basis, axis)
        self.first_moment.lerp_(gradient, 1 - BETA1)
        self.second_moment.lerp_(gradient.square(), 1 - BETA2)
        second_moment = self.second_moment
        if self._damping:
            second_moment = second_moment + self._damping * second_moment.mean(dim=(1, 2), keepdim=True)
        direction = self.first_moment / second_moment.sqrt().add_(1e-10)
        for axis, basis in self.bases.items():
            direction = _rotate(direction, basis.mT, axis)
        for weight, weight_direction in zip(self.weights, self._unstack(direction), strict=True):
            weight.addcmul_(weight_direction, step_size, value=-1)

    def update_bases(self) -> None:
        """Recompute the eigenbases, and transform Adam's moments into them."""
        for axis, basis in self.bases.items():
            gram_matrix = self.gram_matrices[axis]
            scale = gram_matrix.amax(dim=(1, 2), keepdim=True).clamp_min(1e-30)
            # The ridge keeps LAPACK from failing on the zero rows of dead units.
            ridge = 1e-7 * torch.eye(gram_matrix.shape[1], device=gram_matrix.device)
            new_basis = _compute_eigenvectors(gram_matrix / scale + ridge)
            if new_basis is None:
                continue  # any orthonormal basis gives a valid step
            rotation = basis.mT @ new_basis
            self.first_moment.copy_(_rotate(self.first_moment, rotation, axis))
            self.second_moment.copy_(_rotate(self.second_moment, rotation.square(), axis))
            basis.copy_(new_basis)


def _rotate(matrices: Tensor, basis: Tensor, axis: int) -> Tensor:
    """Return basis^T matrices for `axis` 1, and matrices basis for `axis` 2."""
    return basis.mT @ matrices if axis == 1 else matrices @ basis


def _compute_eigenvectors(matrices: Tensor) -> Tensor | None:
    """Return the eigenvectors of symmetric matrices (n_matrices, n, n) as columns, or None if the solver fails.

    In float32, and above all on a GPU, the solver may not converge or may return NaN for degenerate eigenvalues.
    """
    for device, dtype in ((matrices.device, matrices.dtype), (torch.device("cpu"), torch.float64)):
        with suppress(RuntimeError):  # LinAlgError, or a cuSOLVER status
            eigenvectors: Tensor = torch.linalg.eigh(matrices.to(device, dtype)).eigenvectors
            if eigenvectors.isfinite().all():
                return eigenvectors.to(matrices)
    return None

"""The private API of normflows."""

from __future__ import annotations

from abc import ABC, abstractmethod

from normflows.flows.neural_spline.coupling import PiecewiseRationalQuadraticCoupling
from torch import Tensor


class CustomSplineCoupling(PiecewiseRationalQuadraticCoupling, ABC):  # type: ignore[misc]
    """The spline coupling layer of normflows, with the spline implemented by a subclass.

    normflows has no argument that selects the spline. Its own subclasses override `_piecewise_cdf`.
    """

    @abstractmethod
    def apply_splines(self, inputs: Tensor, parameters: Tensor, *, inverse: bool) -> tuple[Tensor, Tensor]:
        """Transform each feature with its spline.

        Args:
            inputs: The features to transform, of shape (n_rows, n_features).
            parameters: The network's outputs, of shape (n_rows, n_features, 3 n_bins - 1).
            inverse: Whether to evaluate the inverse splines.

        Returns:
            The transformed features and the logarithms of their derivatives, both of shape (n_rows, n_features).
        """

    def _piecewise_cdf(self, inputs: Tensor, transform_params: Tensor, inverse: bool = False) -> tuple[Tensor, Tensor]:
        return self.apply_splines(inputs, transform_params, inverse=inverse)

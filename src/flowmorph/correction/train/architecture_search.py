"""Choose the ensemble size and the network size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from flowmorph.aliases import Array
from flowmorph.correction.config import Config
from flowmorph.correction.model.header import Header
from flowmorph.modelfile.limits import MAX_HIDDEN

CANDIDATE_SIZES = (12, 4), (24, 8), (48, 8)  # hidden units and spline bins
MIN_LOSS_IMPROVEMENT = 0.02  # in one coordinate. It equals the gain from a conditional width that is 2% smaller.


def choose_ensemble_size(header: Header, config: Config) -> int:
    """Choose the ensemble size.

    Args:
        header: Provides the coordinates and the hidden units of one member.
        config: Its `fits`, if set, is the result.

    Returns:
        3 for up to 4 coordinates, 2 for up to 8, and otherwise 1, as far as the merged network fits into MAX_HIDDEN.
    """
    if config.fits:
        return config.fits
    if len(header.coordinates) <= 4:
        ensemble_size = 3
    elif len(header.coordinates) <= 8:
        ensemble_size = 2
    else:
        ensemble_size = 1
    return min(ensemble_size, MAX_HIDDEN // header.hidden)


def choose_network_size(header: Header, config: Config, run_trial: Callable[[Header], Array]) -> Header:
    """Grow the networks through CANDIDATE_SIZES while any coordinate's loss falls by MIN_LOSS_IMPROVEMENT.

    Args:
        header: The model's header.
        config: If it sets `hidden` or `bins`, or leads to an ensemble, there is no search.
        run_trial: Returns the validation losses after a short training, of shape (n_coordinates,).

    Returns:
        The header with the chosen `hidden` and `bins`.
    """
    if config.hidden or config.bins or choose_ensemble_size(header, config) > 1:
        return header
    best_header, *candidates = (replace(header, hidden=hidden, bins=bins) for hidden, bins in CANDIDATE_SIZES)
    best_losses = run_trial(best_header)
    for candidate in candidates:
        losses = run_trial(candidate)
        if (best_losses - losses).max() < MIN_LOSS_IMPROVEMENT:
            break
        best_header, best_losses = candidate, losses
    return best_header

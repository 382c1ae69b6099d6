"""A gradient-boosted classifier that accepts negative weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost
from scipy.special import expit

from flowmorph.aliases import Array

MAX_TREES = 1000
EARLY_STOPPING_ROUNDS = 20


@dataclass(frozen=True)
class Classifier:
    """A trained binary classifier. Its methods take `inputs` of shape (n_rows, n_features)."""

    booster: xgboost.Booster

    def __call__(self, inputs: Array) -> Array:
        """Return the log odds of the positive class, shape (n_rows,)."""
        log_odds: Array = self.booster.inplace_predict(inputs, predict_type="margin")
        return log_odds

    def compute_contributions(self, inputs: Array) -> Array:
        """Return each feature's additive contribution to the log odds, shape (n_rows, n_features)."""
        contributions: Array = self.booster.predict(xgboost.DMatrix(inputs), pred_contribs=True, approx_contribs=True)
        return contributions[:, :-1]  # the last column is the bias


def fit_classifier(
    inputs: Array,
    labels: Array,
    weights: Array,
    training_indices: Array,
    validation_indices: Array,
    settings: Mapping[str, Any],
) -> Classifier:
    """Train xgboost on the weighted logistic loss, with early stopping.

    xgboost rejects negative weights, so they enter through a custom objective. The gradient w (p − y) has their sign,
    and determines the optimum. The Hessian |w| p (1 − p) only scales the step.

    Args:
        inputs: Shape (n_rows, n_features).
        labels: y, True for the positive class. Shape (n_rows,).
        weights: w, shape (n_rows,). Each class must have a positive sum.
        training_indices: The rows to fit.
        validation_indices: The rows whose loss decides when to stop.
        settings: xgboost's parameters.

    Returns:
        The classifier at the iteration with the lowest validation loss.
    """
    weights = weights.astype(np.float32)
    prior_log_odds = float(np.log(weights[labels].sum(dtype=np.float64) / weights[~labels].sum(dtype=np.float64)))
    training_labels = labels[training_indices].astype(np.float32)
    training_weights = weights[training_indices]
    abs_training_weights = np.abs(training_weights)
    validation_signs = np.where(labels[validation_indices], -1, 1).astype(np.float32)
    validation_weights = weights[validation_indices].astype(np.float64)

    def compute_derivatives(log_odds: Array, _: xgboost.DMatrix) -> tuple[Array, Array]:
        probabilities = expit(log_odds)
        gradient = training_weights * (probabilities - training_labels)
        return gradient, abs_training_weights * probabilities * (1 - probabilities)

    def compute_validation_loss(log_odds: Array, _: xgboost.DMatrix) -> tuple[str, float]:
        # A sum and not a mean, because xgboost compares the loss after rounding it to six decimals.
        return "loss", float(np.sum(validation_weights * np.logaddexp(0, validation_signs * log_odds)))

    thread_count = settings.get("nthread")
    booster = xgboost.train(
        {"base_score": prior_log_odds, "disable_default_eval_metric": True, **settings},
        xgboost.QuantileDMatrix(inputs.take(training_indices, axis=0), nthread=thread_count),
        MAX_TREES,
        evals=[(xgboost.DMatrix(inputs.take(validation_indices, axis=0), nthread=thread_count), "validation")],
        obj=compute_derivatives,
        custom_metric=compute_validation_loss,
        early_stopping_rounds=EARLY_STOPPING_ROUNDS,
        verbose_eval=False,
    )
    return Classifier(booster[: booster.best_iteration + 1])

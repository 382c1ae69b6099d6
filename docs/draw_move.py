"""Draw move.png. The curves are a trained model's distributions, and the arrows end at its corrector's results."""

from pathlib import Path

import numpy as np
import torch
from scipy.integrate import cumulative_trapezoid

import flowmorph
from flowmorph import plot, toy

PT = 40.0
MISMODELLING = 4  # in units of the toy's default, so that the displacements are visible
SAMPLE_STYLES = (("Simulation", plot.COLOURS[plot.BEFORE]), ("Data", plot.COLOURS[plot.DATA]))
ARROW_COLOUR = plot.COLOURS[plot.AFTER]
ARROW_STYLE = {"arrowstyle": "-|>", "color": ARROW_COLOUR, "linewidth": 1.8, "shrinkA": 0, "shrinkB": 0}
LABEL_STYLE = {"textcoords": "offset points", "ha": "center", "color": ARROW_COLOUR}


def compute_probability(model, values, switch):
    """Return the density at `values`, or the probability for a point mass."""
    context = torch.tensor([[PT, switch]]).expand(len(values), 2)
    return model.to_normflows().log_prob(torch.tensor(values)[:, None].float(), context).exp().detach().numpy()


def compute_cdf(model, grid, switch):
    """Return the CDF, including any point mass at 0, on a sorted `grid` that spans the continuum."""
    cdf = cumulative_trapezoid(compute_probability(model, grid, switch), grid, initial=0)
    if model.header.features[0].masses:
        cdf += compute_probability(model, np.zeros(1), switch)[0]
    return cdf


def draw_arrows(axes, x, y, p):
    """Draw the path from the uncorrected value `x`, at the cumulative probability `p`, to the corrected value `y`."""
    for start, end in (((x, 0), (x, p)), ((x, p), (y, p)), ((y, p), (y, 0))):
        axes.annotate("", end, start, arrowprops=ARROW_STYLE)
    label_offset = 9 * np.sign(x - y)
    axes.annotate("$x$", (x, 0), (label_offset, 7), **LABEL_STYLE)
    axes.annotate("$y$", (y, 0), (-label_offset, 7), **LABEL_STYLE)
    axes.annotate("$p$", ((x + y) / 2, p), (0, -13), **LABEL_STYLE)


def draw_panel(subplot_spec, feature, *, grid, bin_edges, values, events, title):
    """Train a model of `feature`, and draw how it corrects `values`. The numbers `events` seed the random numbers."""
    mc = toy.photons(100_000, 0, seed=1)
    data = toy.photons(100_000, MISMODELLING, seed=2)
    model = flowmorph.train({"features": [feature], "conditions": ["pt"], "fits": 1}, mc=mc, data=data, progress=False)
    histogram_axes, cdf_axes = subplot_spec.subgridspec(2, 1, height_ratios=(1, 2), hspace=0.06).subplots(sharex=True)
    mc_cdf = compute_cdf(model, grid, switch=0)
    data_cdf = compute_cdf(model, grid, switch=1)
    for cdf, (label, colour) in zip((mc_cdf, data_cdf), SAMPLE_STYLES, strict=True):
        cdf_with_step = np.r_[0, cdf[0], cdf]
        fractions = np.diff(np.interp(bin_edges, np.r_[-1e-9, 0, grid], cdf_with_step))
        histogram_axes.stairs(fractions, bin_edges, color=colour, label=label, linewidth=1.5)
        cdf_axes.plot(np.r_[0, 0, grid], cdf_with_step, color=colour)

    columns = {feature: np.array(values), "pt": PT, "event": np.array(events)}
    corrected = flowmorph.FlowCorrector(model).correct(columns)[feature]
    for x, y in zip(values, corrected, strict=True):
        p = np.interp(y, grid, data_cdf)
        if x == 0:
            assert p < mc_cdf[0]
        else:
            assert abs(p - np.interp(x, grid, mc_cdf)) < 0.002
        draw_arrows(cdf_axes, x, y, p)
    histogram_axes.set(ylabel="Fraction per bin", ylim=(0, None), title=title)
    cdf_axes.set(xlabel=f"{feature}, at pT = {PT:.0f} GeV", ylabel="CDF $F$", xlim=bin_edges[[0, -1]], ylim=(0, 1))


with plot.Look().figure(2, (4.8, 4.6), measured=True) as (figure, (left, right)):
    draw_panel(
        left,
        "s4",
        grid=np.linspace(0.01, 0.999, 4000),
        bin_edges=np.linspace(0.5, 1, 31),
        values=[0.8],
        events=[0],
        title="An object keeps its quantile",
    )
    draw_panel(
        right,
        "ecalIso",
        grid=np.linspace(0.01, 30, 9000),
        bin_edges=np.arange(-0.5, 6, 0.2),
        values=[0.0, 2.8],
        events=[1, 0],
        title="A point mass is a step",
    )
figure.savefig(Path(__file__).with_name("move.png"), dpi=130)

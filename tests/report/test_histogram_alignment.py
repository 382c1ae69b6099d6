"""Users' histograms are aligned by label, or rejected."""

import hist
import numpy as np
import pandas as pd
import pytest
from hist.axis import IntCategory, Regular, StrCategory, Variable

from flowmorph import FlowmorphError, nuisance_templates


def fill_categories(yields, **options):
    axis = StrCategory(list(yields), name="process", **options)
    histogram = hist.Hist(Regular(2, 0, 2, name="x"), axis, storage="weight")
    return histogram.fill(np.full(len(yields), 1.5), list(yields), weight=list(yields.values()))


@pytest.mark.parametrize("growth", [False, True])
def test_nuisance_templates_aligns_category_labels(growth):
    nominal = fill_categories({"dy": 1000, "tt": 10}, growth=growth)
    ((up, down),) = nuisance_templates(nominal, [fill_categories({"tt": 11, "dy": 1000}, growth=growth)])
    np.testing.assert_allclose([up.values()[1], down.values()[1]], [[1000, 11], [1000, 9]])


def test_nuisance_templates_treats_unfilled_growing_category_as_empty():
    nominal = fill_categories({"rare": 1, "dy": 1000}, growth=True)
    ((up, down),) = nuisance_templates(nominal, [fill_categories({"dy": 1000}, growth=True)])
    np.testing.assert_allclose([up.values()[1], down.values()[1]], [[2, 1000], [0, 1000]], atol=1e-9)


def test_nuisance_templates_aligns_pandas_index():
    ((up, _),) = nuisance_templates(pd.Series({"dy": 1000, "tt": 10}), [pd.Series({"tt": 11, "dy": 1000})])
    np.testing.assert_allclose(up, [1000, 11])


def test_nuisance_templates_accepts_equal_edges_of_other_axis_type():
    nominal, replica = hist.Hist(Regular(3, 0, 0.3)), hist.Hist(Variable([0, 0.1, 0.2, 0.3]))
    ((up, _),) = nuisance_templates(nominal.fill([0.15]), [replica.fill([0.15, 0.15])])
    np.testing.assert_allclose(up.values(), [0, 2, 0])


@pytest.mark.parametrize(
    ("nominal_axes", "replica_axes"),
    [
        ([Regular(2, 0, 2)], [Regular(2, 0, 3)]),
        ([Regular(2, 0, 2e-12)], [Regular(2, 0, 3e-12)]),
        ([Variable([-np.inf, 0, np.inf])], [Variable([-np.inf, 1, np.inf])]),
        ([Regular(2, 0, 2, underflow=False)], [Regular(2, 0, 2, overflow=False)]),
        ([Regular(2, 0, 2, underflow=False)], [IntCategory([0, 1])]),
        ([StrCategory(["a", "b"])], [StrCategory(["a", "c"])]),
        ([StrCategory(["a", "b"])], [StrCategory(["a"])]),
        ([StrCategory(["a"], growth=True)], [StrCategory(["a", "b"], growth=True)]),
        ([Regular(2, 0, 2, name=name) for name in "xy"], [Regular(2, 0, 2, name=name) for name in "yx"]),
    ],
)
def test_nuisance_templates_raises_for_other_bins(nominal_axes, replica_axes):
    with pytest.raises(FlowmorphError, match=r"replicas\[1\] is not a histogram with the nominal one's bins: its ax"):
        nuisance_templates(hist.Hist(*nominal_axes), [hist.Hist(*nominal_axes), hist.Hist(*replica_axes)])

"""The replicas' uncertainty of a histogram."""

import hist
import pytest

from flowmorph import FlowmorphError, replica_error


def test_replica_error_aligns_categories_and_compares_edges():
    nominal = hist.Hist(hist.axis.StrCategory(["a", "b"])).fill(["a", "a", "b"])
    replica = hist.Hist(hist.axis.StrCategory(["b", "a"])).fill(["a", "a", "b", "b"])
    assert replica_error(nominal, [replica]).tolist() == [0, 1]
    with pytest.raises(FlowmorphError, match="axis 0"):
        replica_error(hist.Hist(hist.axis.Regular(2, 0, 1)), [hist.Hist(hist.axis.Regular(2, 0, 2))])

import numpy as np

from jaxlog_tracking.analysis.bands import Estimator
from jaxlog_tracking.analysis.curves import curve_of
from jaxlog_tracking.runs.reader import load
from jaxlog_tracking.views.heatmaps import heatmap_of
from tests.runs.made import write_run


def test_steps_that_were_not_logged_stay_empty():
    steps = [*range(1, 201), *range(901, 1011)]
    run = load(write_run("run", {"rms": [1 if step < 930 else np.nan for step in steps]}, steps))
    heatmap = heatmap_of({0: curve_of([run], "rms")}, Estimator(), 100)
    (gap,) = np.flatnonzero(np.isnan(heatmap.values[0]))
    assert heatmap.edges[gap : gap + 2].tolist() == [200.5, 900.5]
    assert 925 < heatmap.edges[np.isinf(heatmap.values[0]).argmax()] < 930

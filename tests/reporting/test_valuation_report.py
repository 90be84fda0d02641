import base64
import re

import numpy as np

import untrain
from untrain.reporting.valuation import _plot_value_histogram


def test_histogram_log_axis_has_plain_number_labels():
    for values, expected in [
        (np.r_[np.zeros(2000), 1.0], {"1", "10", "100", "1,000"}),
        (np.array([0, 0, 0, 1.0]), {"1"}),
    ]:
        svg = base64.b64decode(_plot_value_histogram(values).source.partition(",")[2]).decode()
        texts = set(re.findall(r">([^<>]+)</text>", svg))
        assert expected <= texts
        assert not any("$" in text for text in texts)


def test_rare_error_reason_is_listed_beside_a_common_one(tmp_path):
    rng = np.random.default_rng(0)
    y = np.arange(280) % 2
    x = rng.normal(size=(280, 2)) + 8 * y[:, None]
    x[-1] = 500
    page = (untrain.diagnose(x, y, predictions=1 - y).save(tmp_path / "out") / "report.html").read_text()
    assert "Row 279: 1 predicted as 0" in page.split("It is an outlier")[1]
    assert page.split("The model underfits")[1].split("result.json has the others")[0].count("predicted as") == 50

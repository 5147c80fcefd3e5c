"""The stored measurements, as the results page shows them."""

import pandas as pd
import pytest

from cfxlib.course.tables import results_html


@pytest.mark.parametrize(
    ("chips", "said"),
    [
        (["old", "old"], "on old: "),
        (["old", "new"], "on old for graft and new for partswap, whose times do not compare: "),
    ],
)
def test_one_commands_rows_share_a_table_that_names_their_hardware(
    monkeypatch, tmp_path, chips, said
):
    alike = {"data": "birds", "model": "m", "metric": "seconds", "n": 9, "counted": 9}
    rows = {"row": ["graft", "partswap"], "value": [2, 1], "hardware": chips}
    lines = pd.DataFrame(alike | rows | {"low": None, "high": None, "command": "measure"})
    lines.to_csv(tmp_path / "times.csv")
    monkeypatch.setattr("cfxlib.course.tables.results_folder", lambda: tmp_path)
    page = results_html("times")
    caption, table = page.split("<table")
    assert said in caption and all(row in table for row in rows["row"])

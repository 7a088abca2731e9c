import csv
import io
import json
from pathlib import Path

import pytest

from tests.toy import TOY
from ulpscope.devices.catalog import cpu_device
from ulpscope.lab.exports import summary, to_csv, with_tables
from ulpscope.steps import finish
from ulpscope.storage import to_json

DATA = Path(__file__).parents[1] / "data"


def document(**values):
    params = TOY.params(**values)
    result = finish(TOY.experiment(params, cpu_device()))
    environment = {"ulpscope": "0.1.0", "device": "CPU"}
    return with_tables(summary("toy", params, result, environment), result)


def test_json_is_strict_and_keeps_the_format_of_version_1():
    found = json.loads(to_json(document()), parse_constant=pytest.fail)
    assert found == json.loads((DATA / "result_v1.json").read_text())
    assert found["metrics"] == {"total": 4.0, "lost": "nan", "absent": None}
    assert [row["y"] for row in found["tables"]["points"]] == [1.2e-7, "-inf"]


def test_csv_keeps_the_format_of_version_1():
    lines = to_csv(document()).splitlines()
    assert lines == (DATA / "result_v1.csv").read_text().splitlines()
    assert {"result,,source,measured", "tables.points,0,y,1.2e-07"} <= set(lines)


@pytest.mark.parametrize(
    ("note", "cell"), [("=1+1", "'=1+1"), ("@x", "'@x"), ("-1.5", "-1.5"), ('a,"b"', 'a,"b"')]
)
def test_text_in_csv_is_never_a_formula(note, cell):
    rows = csv.DictReader(io.StringIO(to_csv(document(note=note))))
    assert {row["value"] for row in rows if row["name"] == "note"} == {cell}

import json
from pathlib import Path

import pytest

from seatrial.base.errors import BadInput
from seatrial.history import SCHEMA_VERSION, HistoryWarning, append_record, load_records

PATH = Path("history.jsonl")
KEY = {"board": "cpu", "model": "org/é", "image": None, "config": "small"}


def cell(users, tps, **more):
    return {"workload": {"concurrency": users, "gen_tokens": 8, **more}, "tps": tps}


def test_a_rerun_merges_and_each_cell_keeps_its_date_and_clean_flag():
    append_record(PATH, KEY | {"date": "1", "clean": True, "cells": [cell(1, 10), cell(2, 20)]})
    append_record(PATH, KEY | {"date": "2", "clean": False, "cells": [cell(2, 21), cell(2, 5, gen_tokens=9)]})
    [row] = load_records(PATH)
    assert (row["schema_version"], row["date"]) == (SCHEMA_VERSION, "2")
    cells = [(each["tps"], each["date"], each["clean"]) for each in row["cells"]]
    assert cells == [(10, "1", True), (21, "2", False), (5, "2", False)]


def test_cells_without_a_workload_table_are_keyed_by_their_own_keys():
    append_record(PATH, KEY | {"cells": [{"concurrency": 1, "tps": 1}, {"concurrency": 2, "tps": 2}]})
    append_record(PATH, KEY | {"cells": [{"concurrency": 1.0, "tps": 3}, {"concurrency": 2, "most": 9, "tps": 4}]})
    assert [each["tps"] for each in load_records(PATH)[0]["cells"]] == [2, 3, 4]


@pytest.mark.parametrize("change", [{"config_hash": "new"}, {"image": "v2"}, {"board": "orin"}, {"config": None}])
def test_another_configuration_does_not_merge(change):
    append_record(PATH, KEY | {"config_hash": "old", "cells": [cell(1, 10)]})
    append_record(PATH, KEY | {"config_hash": "old", "cells": [cell(1, 11)]} | change)
    assert [row["cells"][0]["tps"] for row in load_records(PATH)] == [10, 11]


def test_legacy_newer_and_keyless_rows_stay_raw():
    rows = [KEY | {"cells": [cell(1, 1)]}, KEY | {"schema_version": 99, "cells": [cell(1, 2)]}]
    saved = "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))  # as Notepad would leave it
    PATH.write_bytes(saved.encode())
    for row in ({"note": "x"}, {"note": "x"}, KEY | {"cells": [cell(1, 3)]}, KEY | {"cells": [cell(1, 4)]}):
        append_record(PATH, row)
    assert load_records(PATH)[:4] == [*rows, {"note": "x"}, {"note": "x"}]
    assert len(load_records(PATH)) == 5
    assert PATH.read_bytes().startswith(saved.encode())


def test_a_torn_last_line_is_reported_and_kept_aside():
    PATH.write_text('{"a": 1}\n{"b": ')
    with pytest.warns(HistoryWarning, match="line 2 is torn"):
        assert load_records(PATH) == [{"a": 1}]
    with pytest.warns(HistoryWarning, match="kept in history.jsonl.torn"):
        append_record(PATH, {"c": 3})
    assert load_records(PATH) == [{"a": 1}, {"c": 3}]
    assert Path("history.jsonl.torn").read_text() == '{"b": \n'


def test_a_damaged_line_in_the_middle_survives_a_merge():
    PATH.write_text("<<<<<<< HEAD\n")
    for tps in (1, 2):
        append_record(PATH, KEY | {"cells": [cell(1, tps)]})
    with pytest.warns(HistoryWarning, match="line 1 is not a JSON object"):
        assert len(load_records(PATH)) == 1


def test_a_row_that_is_not_json_is_refused():
    with pytest.raises(BadInput):
        append_record(PATH, {"tps": float("nan")})
    assert load_records(PATH) == []

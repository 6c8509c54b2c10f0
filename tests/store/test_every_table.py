"""Each of the file's tables, in pandas, CSV and Parquet."""

import csv
from pathlib import Path

import pytest
from export_runs import export
from made_up_nodes import made_up, written

import moneq
from moneq.accounting.call_tree import PathSums
from moneq.common.diagnostics import Code, Diagnostic
from moneq.store import schema
from moneq.store.read import tables
from moneq.store.read.run import carried_over
from moneq.store.write.run_file import RunFileWriter

pandas = pytest.importorskip("pandas")

TERMINAL_NAME = "\x1b]0;title\x07\x9b2J\u202e"


def two_gpus():
    """Two nodes with one rank and one GPU each. The second is estimated."""
    names = ["solve", "halo", "solve > halo", TERMINAL_NAME]
    paths = [PathSums(n + 1, parent, n, 1, 1.0, 5.0) for n, parent in enumerate((0, 1, 0, 2))]
    return written(
        made_up(
            names,
            schema.NodeRow(f"n{node}", complete=True, estimated=bool(node), energy_j=20.0),
            [schema.SensorRow("nvml", "gpu", "gpu", "J", f"gpu-{node}")],
            diagnostics=[Diagnostic(Code.SENSOR_GAP, "=gap.")],
            path_sums=paths,
            node_sensors=[schema.NodeSensorRow(counted=True, energy_j=20.0)],
            rank_nodes=[schema.RankNodeRow(7 - node, energy_j=20.0)],
            rank_sensors=[schema.RankSensorRow(7 - node, 0, 20.0)],
            rank_cpus=[schema.RankCpuRow(7 - node, 0, 3)],
            rank_regions=[
                schema.RankRegionRow(7 - node, n, 1, 1.0, 1.0, 5.0, 5.0) for n in range(4)
            ],
        )
        for node in range(2)
    )


def csv_rows(table):
    export("out.csv", "--table", table)
    with open("out.csv", newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_every_table_is_the_same_in_each_format_and_replaces_any_other(monkeypatch):
    pytest.importorskip("pyarrow")
    run = two_gpus()
    wholes = {name: run.to_pandas(name) for name in tables.TABLES}
    monkeypatch.setattr(tables, "_BATCH_ROWS", 3)
    for name, whole in wholes.items():
        header, *rows = csv_rows(name)
        assert (header, len(rows)) == (list(whole), len(whole))
        export("out.parquet", "--table", name)
        pandas.testing.assert_frame_equal(
            pandas.read_parquet("out.parquet"), whole, check_dtype=False
        )
    assert wholes.keys() == {"samples", *schema.TABLES}


def test_a_path_reads_as_its_names_and_no_name_passes_for_a_path():
    paths = two_gpus().to_pandas("paths")
    assert paths[["path", "parent", "depth", "region", "energy_j"]].values.tolist() == [
        ["solve", "", 1, "solve", 30],
        ['"solve > halo"', "", 1, "solve > halo", 10],
        ["solve > halo", "solve", 2, "halo", 20],
        [f"solve > halo > {TERMINAL_NAME}", "solve > halo", 3, TERMINAL_NAME, 10],
    ]


def test_a_ranks_rows_name_its_node_and_device_and_say_if_they_are_estimated():
    run = two_gpus()
    owned = run.to_pandas("rank_sensors")[["rank", "node", "device", "counted", "estimated"]]
    assert owned.values.tolist() == [
        [7, "n0", "gpu-0", True, False],
        [6, "n1", "gpu-1", True, True],
    ]
    assert run.to_pandas("rank_cpus").node.tolist() == ["n0", "n1"]
    assert run.to_pandas("rank_regions").estimated.tolist() == [False] * 4 + [True] * 4


def test_no_text_in_a_csv_steers_a_terminal_or_a_spreadsheet():
    two_gpus()
    assert csv_rows("regions")[-1][0] == r"\x1b]0;title\x07\x9b2J\u202e"
    assert csv_rows("warnings")[1] == ["'=gap.", "sensor-gap", "error"]
    for table in tables.TABLES:
        assert all(cell.isprintable() for row in csv_rows(table) for cell in row)


def test_a_csv_of_an_earlier_release_is_replaced_but_not_one_with_a_users_column():
    two_gpus()
    earlier = b"name,calls,time_s,energy_j,self_j,too_short,left_open,estimated"
    for header, status in ((earlier, 0), (earlier + b",notes", 1), (b"name,amount", 1)):
        Path("out.csv").write_bytes(header + b"\r\n")
        export("out.csv", status=status)
        assert Path("out.csv").read_bytes().startswith(header) == bool(status)


def test_functions_and_work_have_their_places_and_outlast_an_import():
    more = {
        "functions": [("main", "a.out", 1.0, 2.0), ("dgemm", "libblas.so", 3.0, 8.0)],
        "stacks": [(-1, 0, 10.0, 2.0), (0, 1, 8.0, 8.0)],
        "work": [("steps", 4.0), ("restarts", 0.0)],
    }
    attributes = schema.Attributes(energy_j=10.0, mpi_j=1.0, labels='{"n": "2"}', exit_status=3)
    RunFileWriter("run.h5").finish(attributes, [], [], {}, [], **more)
    run = moneq.load("run.h5")
    assert (run.work, run.mpi_j) == ({"steps": 4, "restarts": 0}, 1)
    assert run.to_pandas("work").j_per_unit.fillna(-1).tolist() == [2.5, -1]
    stacks = run.to_pandas("stacks")[["path", "library"]].values.tolist()
    assert stacks == [["main", "a.out"], ["main > dgemm", "libblas.so"]]
    kept = {"labels": '{"n": "2"}', "job": "{}", "exit_status": 3, "mpi_j": 1}
    assert carried_over(run) == (kept, more)

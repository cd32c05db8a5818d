"""`tbshim.read_scalars` and `tbshim export`."""

import csv
import io
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import Job, command, losses, rebuild, scalar_event, write_plain_file
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.scalar.summary_v2 import scalar_pb

import tbshim

DATA = Path(__file__).parents[2] / "data"


def points(path, **options):
    table = tbshim.read_scalars(path, **options)
    return sorted(zip(table.tag, table.step, table.value, strict=True))


def files_in(folder):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in folder.rglob("*")}


def test_the_table_has_what_rebuild_keeps(logs, wandb, capsys):
    for steps, value in ((range(1, 300), 0.1), (range(200, 250), 2**40 + 1)):
        job = Job(logs, wandb, axes={"* vs samples": "samples"})
        for step in steps:
            job.scalars([("loss", value, step), ("loss vs samples", value, 8 * step)])
            job.wandb_log({"theirs": value, "word": "x"}, step) if step % 10 == 0 else None
        job.text("sample", "a text", step)
        job.close()
    table, rows = points(logs), csv.DictReader(io.StringIO(command(capsys, "export", logs)[1]))
    assert table == sorted((row["tag"], int(row["step"]), float(row["value"])) for row in rows)
    assert len(points(logs, tags="loss", all_branches=True)) == 299 + 50
    assert table == sorted(p for p in rebuild(logs, wandb).points() if not isinstance(p[2], str))
    assert [value for tag, _, value in table if tag == "loss"] == [0.1] * 199 + [2**40 + 1] * 50
    assert points(logs) == table


def test_values_that_were_logged_in_a_burst_are_exact(logs):
    values = [(-1.1) ** (step % 200) for step in range(1000)]
    job = Job(logs)
    job.scalars([("loss", value, step) for step, value in enumerate(values)])
    job.close()
    assert tbshim.read_scalars(logs).value.tolist() == values


def test_a_series_that_goes_back_in_another_writers_file_replaces_its_points(logs):
    again = [scalar_event("loss", -1, step) for step in range(5000, 5500)]
    write_plain_file(logs, [*range(1, 6000), *again])
    assert points(logs) == losses(range(1, 5000)) + [("loss", s, -1) for s in range(5000, 5500)]


def test_a_tree_has_a_name_for_each_run(logs):
    write_plain_file(logs / "a" / "tensorboard", [scalar_event("[é]", math.inf, 3, walltime=7.5)])
    write_plain_file(logs / "a" / "logs", [scalar_event("left out", 0, 0), 4])
    for rank in range(2):
        Job(logs / "b", slot=f"rank{rank}").train([rank]).close()
    table = tbshim.read_scalars(logs, tags=["lo*", "[é]"])
    assert table.run.tolist() == ["a", "a-2", "b (rank0)", "b (rank1)"]
    assert table.iloc[1].to_dict() == {
        "run": "a-2",
        "tag": "[é]",
        "step": 3,
        "value": math.inf,
        "wall_time": 7.5,
    }
    nothing = tbshim.read_scalars(logs, tags="none")
    assert nothing.empty
    assert nothing.dtypes.equals(table.dtypes)


def test_an_earlier_experiment_comes_only_with_all_branches(logs):
    for rate, steps in ((1, range(5)), (2, range(3))):
        Job(logs, config={"lr": rate}).train(steps).close()
    assert points(logs) == losses(range(3))
    assert len(points(logs, all_branches=True)) == 8


def test_tensors_and_sub_folders_of_another_writer(logs):
    write_plain_file(logs, [Event(summary=scalar_pb("tensor", 0.5), step=1, wall_time=1)])
    write_plain_file(logs / "loss_a", range(1000))
    assert points(logs) == [*losses(range(1000), "loss/a"), ("tensor", 1, 0.5)]


def test_a_live_job_and_a_half_written_record_are_read_without_a_change(logs, capsys):
    job = Job(logs / "live").train(range(3)).flush()
    path = write_plain_file(logs / "torn", range(4))
    path.write_bytes(path.read_bytes()[:-5])
    path.parent.chmod(0o555)
    before = files_in(logs.parent)
    assert points(logs) == sorted(2 * losses(range(3)))
    assert command(capsys, "export", logs)[0] == 0
    assert files_in(logs.parent) == before
    job.close()


def test_damage_is_named_and_the_rest_is_read(logs, capsys, caplog):
    path = write_plain_file(logs, [1, scalar_event("hurt", 0, 2), 3])
    path.write_bytes(path.read_bytes().replace(b"hurt", b"HURT"))
    assert points(logs) == losses([1, 3])
    assert "corrupt record" in caplog.text
    code, printed = command(capsys, "export", logs)
    assert (code, printed.count(",loss,"), printed.count("corrupt record")) == (1, 2, 1)


def test_a_url(tmp_path):
    store = pytest.importorskip("fsspec").filesystem("memory")
    Job(tmp_path / "local").train(range(3)).close()
    store.put(str(tmp_path / "local"), f"/{tmp_path.name}/runs/a", recursive=True)
    before = store.find(tmp_path.name, detail=True)
    table = tbshim.read_scalars(f"memory://{tmp_path.name}/runs")
    assert table[["run", "step"]].to_numpy().tolist() == [["a", 0], ["a", 1], ["a", 2]]
    assert store.find(tmp_path.name, detail=True) == before


@pytest.mark.parametrize(
    "folder", sorted(DATA.glob("format*/*/logs")), ids=lambda p: "-".join(p.parts[-3:-1])
)
def test_folders_of_earlier_releases(folder, logs):
    before = files_in(shutil.copytree(folder, logs))
    assert points(logs, tags="loss") == losses(range(20))
    assert points(logs, tags="pair/*") == [("pair/a", step, step) for step in range(20)]
    assert files_in(logs) == before


def test_csv_keeps_names_as_text_and_needs_no_pandas(logs, capsys, monkeypatch):
    tags = ["=1+1", "-a", 'a,"b"\nc', "a\r=1", "損失"]
    write_plain_file(logs / "@run", [scalar_event(tag, math.nan, -1, 2.5) for tag in tags])
    write_plain_file(logs / "other", [1])
    monkeypatch.setitem(sys.modules, "pandas", None)
    path = logs.parent / "table.CSV"
    assert command(capsys, "export", logs, "--exclude-runs=other", "-o", path) == (0, "")
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["run", "tag", "step", "value", "wall_time"]
    assert rows == [["'@run", tag, "-1", "nan", "2.5"] for tag in ["'=1+1", "'-a", *tags[2:]]]
    code, printed = command(capsys, "export", logs, "-o", path.with_suffix(".parquet"))
    assert (code, "table extra" in printed) == (1, True)
    with pytest.raises(ImportError, match="table extra"):
        tbshim.read_scalars(logs)


def test_parquet_holds_the_data_frame(logs, capsys):
    import pandas

    write_plain_file(logs, [1, scalar_event("=1+1", math.nan, 2)])
    path = logs.parent / "table.Parquet"
    assert command(capsys, "export", logs, "--only", "=*", "-o", path) == (0, "")
    assert pandas.read_parquet(path).equals(tbshim.read_scalars(logs, "=1+1"))


def test_mistakes_are_named(logs, capsys):
    logs.mkdir()
    with pytest.raises(FileNotFoundError, match="no event files"):
        tbshim.read_scalars(logs)
    write_plain_file(logs, [1])
    for flag, message in ((f"-o{logs}.xlsx", ".csv or .parquet"), ("--only=los", "matches --only")):
        code, printed = command(capsys, "export", logs, flag)
        assert (code, message in printed) == (1, True)
    assert not logs.with_suffix(".xlsx").exists()


def test_a_closed_pipe_ends_the_command_quietly(logs):
    write_plain_file(logs, range(5000))
    arguments = [sys.executable, "-m", "tbshim", "export", logs]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"run,tag,step,value,wall_time\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)

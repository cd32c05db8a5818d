"""`tbshim rebuild` through the real SDK, beside what TensorBoard itself shows."""

import json
import re
import shutil
import urllib.parse
import urllib.request

import pytest
from conftest import end_all_writers
from readback import REPOSITORY, losses, points, status_here, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from tbshim import MEGATRON_AXES, SummaryWriter, WandBConfig


def go_back(writer_class, logs, **last_attempt):
    for value, steps in enumerate([range(1, 31), range(21, 28), [16, 17, 18]]):
        with writer_class(logs, **last_attempt if value == 2 else {}) as writer:
            for index, step in enumerate(steps):
                writer.add_scalar("loss", value + index / 64, step)
                writer.add_scalar("loss vs samples", value + index / 64, 8 * step)
                if step % 5 == 0:
                    writer.add_scalar("validation", value, step)


def rebuilt(spawn, server, logs, *flags):
    done = spawn("-m", "tbshim", "rebuild", logs, "--megatron-axes", *flags).ends()
    assert "\x1b" not in done.stdout + done.stderr and "\r" not in done.stderr
    run = server.runs[re.search(r"New run: .*/(\w+)", done.stdout)[1]]
    held = {}
    for row in run.rows:
        for name in row.keys() & run.axes.keys() - {"samples"}:
            held.setdefault(name, []).append([row[run.axes[name]], row[name]])
    return run, held, done


def shown_by_data_server(spawn, logs, tags):
    flags = [
        "--host=127.0.0.1",
        "--port=0",
        "--load_fast=true",
        "--samples_per_plugin=scalars=9999",
    ]
    board = spawn("-m", "tensorboard.main", f"--logdir={logs}", *flags)
    wait_until(lambda: "http://127.0.0.1" in board.stderr)
    url = re.search(r"http://127\.0\.0\.1:\d+", board.stderr)[0]

    def get(path):
        with urllib.request.urlopen(f"{url}/data/plugin/scalars/{path}") as response:
            return json.load(response)

    wait_until(lambda: get("tags").get(".", {}).keys() == set(tags))
    paths = {tag: f"scalars?run=.&tag={urllib.parse.quote(tag)}" for tag in tags}
    return {tag: [point[1:] for point in get(path)] for tag, path in paths.items()}


@pytest.mark.parametrize("writer_class", [SummaryWriter, TorchWriter])
def test_the_run_has_what_tensorboards_data_server_shows(writer_class, logs, server, spawn):
    pytest.importorskip("tensorboard_data_server").server_binary() or pytest.skip("no binary here")
    go_back(writer_class, logs)
    end_all_writers()
    for index, path in enumerate(
        sorted(logs.glob("*tfevents*"), key=lambda p: p.stat().st_mtime_ns)
    ):
        if writer_class is TorchWriter:  # by name, torch's file 10 would come before its file 9
            path.rename(logs / f"events.out.tfevents.{index}")
    old = dict(server.runs)
    run, held, done = rebuilt(spawn, server, logs)
    shown = shown_by_data_server(spawn, logs, held)
    # TensorBoard keeps a series' old points until the new branch has one of that series.
    assert held == shown | {"validation": shown["validation"][:3]}
    assert [row["_step"] for row in run.rows] == [*range(1, 19)]
    assert "uploading: 100%" in done.stderr
    assert "Points that a restart replaced" in done.stdout
    for old_id in old:
        assert f"Old run: {server.url}/team/uncategorized/runs/{old_id}\n" in done.stdout
        assert "system metrics" in done.stdout


def test_purge_step_cuts_as_in_tensorboards_own_reader(logs, server, spawn, warned):
    go_back(SummaryWriter, logs, purge_step=16, config=WandBConfig(axes=MEGATRON_AXES, name="n"))
    assert len(warned("tbshim rebuild")) == 2
    run, held, _ = rebuilt(spawn, server, logs, "--project=right")
    shown = EventAccumulator(str(logs)).Reload().Scalars("validation")
    assert held["validation"] == [[event.step, event.value] for event in shown]
    assert (len(held["validation"]), len(held["loss vs samples"])) == (3, 18)
    assert (run.project, run.fields["displayName"], run.exit_code) == ("right", "n", 0)
    with SummaryWriter(logs) as writer:
        writer.add_scalar("loss", 19 / 4, 19)
    assert (points(run.rows[-1:], "_step"), len(server.runs)) == (losses([19]), 2)
    assert status_here(logs, "--verify") == [("finished", 40, 0)]


def test_a_real_megatron_job_that_went_back(server, spawn, tmp_path):
    source = REPOSITORY.parent / "shared" / "events" / "megatron-1gpu"
    if not source.exists():
        pytest.skip("the public event files are not here")
    (folder,) = {path.parent for path in source.rglob("*tfevents*")}
    logs = shutil.copytree(folder, tmp_path / "logs")
    logs.chmod(0o755)
    _, held, _ = rebuilt(spawn, server, logs)
    assert held == shown_by_data_server(spawn, logs, held)


def test_a_live_run_is_refused_and_its_process_named(program, server, spawn):
    job = program(
        "w = SummaryWriter('logs'); train(w, [1]); w.url; w.flush(); pause()"
    ).wait_paused()
    assert spawn("-m", "tbshim", "rebuild", "logs").ends(1).warned(f"process {job.process.pid} on ")
    assert len(server.runs) == 1

"""A script with a run of its own: its charts, its process, and its output."""

import random
import signal
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import wandb
from conftest import uploader_processes
from readback import KEY, is_gone, losses, offline_run, points, status_here, sync_here, wait_until

from tbshim import SummaryWriter, WandBConfig

NOT_CHARTED = ("_step", "_runtime", "_timestamp", "_tbshim", "tensorboard_step")


def curves(run):
    """Each series' (x, y), on the axis that W&B would chart it on."""
    found = defaultdict(list)
    for row in run.rows:
        for name in row.keys() - NOT_CHARTED:
            found[name].append((row.get(run.axes.get(name) or "_step"), row[name]))
    return found


def output(run):
    return "\n".join(run.streams["output.log"])


def test_run_step_follows_the_scripts_calls(logs, server):
    run = wandb.init()
    with SummaryWriter(logs) as writer:
        for step in range(0, 50, 10):
            writer.add_scalar("loss", step / 4, step)
            wandb.log({"lr": step}, step=step)
            wandb.log({"grad_norm": -step}, step=run.step)
    wandb.finish()
    stored = [(row["_step"], row["lr"], row["grad_norm"], row["loss"]) for row in server.run.rows]
    assert stored == [(step, step, -step, step / 4) for step in range(0, 50, 10)]


def test_the_scripts_global_step_stays_its_own(logs, server):
    for steps in (range(3), range(3, 5)):
        wandb.init(id="a", resume="allow")
        with SummaryWriter(logs) as writer:
            _ = writer.url
            wandb.define_metric("reward", step_metric="global_step")
            for step in steps:
                writer.add_scalar("loss", step / 4, step)
                wandb.log({"reward": -step, "global_step": 2048 * step}, step=step)
                writer.flush_all()
        wandb.finish()
        wait_until(lambda: server.count_shown(server.run) == len(server.run.rows))
    charted = curves(server.run)
    assert charted["reward"] == [(2048 * step, -step) for step in range(5)]
    assert charted["loss"] == [(step, step / 4) for step in range(5)]
    assert status_here(logs, "--verify") == [("finished", 15, 0)]


@pytest.mark.parametrize("axis", [None, "epoch"])
@pytest.mark.parametrize("is_writer_first", [True, False])
def test_a_value_that_is_logged_on_two_scales_is_one_point(is_writer_first, axis, logs, server):
    wandb.init()
    with SummaryWriter(logs) as writer:
        if axis:
            wandb.define_metric("val/recall", step_metric=axis)
        for epoch in range(1, 4):
            for iteration in range(100 * epoch - 2, 100 * epoch + 1):
                writer.add_scalar("loss", 1.0, iteration)
            calls = [
                (writer.add_scalar, "val/recall", epoch / 8, epoch),
                (wandb.log, {"epoch": epoch, "val/recall": epoch / 8}, iteration),
            ]
            for call, *arguments in calls if is_writer_first else reversed(calls):
                call(*arguments), writer.flush()
                if epoch == 1:  # so that the uploader reads between the two calls
                    wait_until(lambda: writer.stats()["wandb"]["delivered"])
    wandb.finish()
    scale = 1 if axis else 100
    assert curves(server.run)["val/recall"] == [(scale * n, n / 8) for n in range(1, 4)]
    assert len(server.run.rows) == 9


def random_calls(rng):
    """The arguments of `wandb.log`, with steps as offsets from `run.step`. The first has one."""
    calls = []
    for value in range(40):
        values = {
            name: value + n / 4 for n, name in enumerate(rng.sample("abc", rng.randint(1, 3)))
        }
        if "c" in values:
            values["global_step"] = 64 * value
        offset = rng.choice([None, None, 0, 1, 7]) if calls else 0
        calls.append((values, offset, rng.choice([None, None, True, False])))
    return calls


@pytest.mark.parametrize("seed", range(2))
def test_the_scripts_curves_are_those_of_wandb_alone(seed, tmp_path):
    """Of several values at one x, wandb keeps only the last, and tbshim may keep the others too."""
    calls, drawn = random_calls(rng := random.Random(seed)), []
    for name in ("alone", "beside"):
        (tmp_path / name).mkdir()
        run, steps = wandb.init(mode="offline", dir=tmp_path / name), []
        writer = SummaryWriter(tmp_path / "logs") if name == "beside" else None
        run.log({"first": 0}, step=0), run.define_metric("c", step_metric="global_step")
        for number, (values, offset, commit) in enumerate(calls):
            steps.append(run.step)
            run.log(values, step=None if offset is None else steps[-1] + offset, commit=commit)
            if writer and rng.random() < 0.7:
                writer.add_scalar("loss", number / 4, 3 * number)
        run.finish()
        if writer:
            writer.close()
        charted = curves(offline_run(tmp_path / name))
        last_of_c = charted["c"][-1]
        drawn.append((steps, dict(charted["a"]), dict(charted["b"]), last_of_c))
        assert all(x == 64 * int(y) for x, y in charted["c"])
    assert drawn[0] == drawn[1]
    assert charted["loss"] and all(x == 12 * y for x, y in charted["loss"])


def test_media_reach_their_own_run_and_no_copy_of_it(logs, server):
    wandb.init(project="first")
    with SummaryWriter(logs) as writer:
        writer.add_scalar("loss", 0.25, 1)
        nested = {"images": [wandb.Image(np.zeros((2, 2), np.uint8))], "number": np.float32(1)}
        table = wandb.Table(columns=["x", "y"], data=[[1, 2]])
        wandb.log({"nested": nested, "chart": wandb.plot.line(table, "x", "y")}, step=1)
        assert isinstance(nested["images"][0], wandb.Image)
    wandb.finish()
    ((row,), files) = server.run.rows, server.run.files
    assert {*row["nested"]["images"]["filenames"], row["chart_table"]["path"]} <= files.keys()
    assert sync_here(logs, "--project", "second") == 0
    assert [points(run.rows) for run in server.runs.values() if run.project == "second"] == [
        losses([1])
    ]


def test_a_bare_log_of_an_image_asks_for_a_run(logs, server, warned):
    with SummaryWriter(logs) as writer:
        writer.add_scalar("loss", 0.25, 1)
        wandb.log({"image": wandb.Image(np.zeros((2, 2), np.uint8))}, step=1)
    (row,) = server.run.rows
    assert (row["image"]["path"] in server.run.files, warned()) == (True, [])
    wandb.init(mode="disabled")  # takes `wandb.log` back from this test's writer


def test_attaching_undoes_nothing_that_the_script_has_done(logs, server):
    for best in (1, 2):
        run = wandb.init(id="a", resume="auto")
        run.summary["best"] = best
        with SummaryWriter(logs) as writer:
            writer.add_scalar("loss", 0.25, best)
        assert Path(run.settings.resume_fname).exists()
        wandb.finish()
        assert server.run.summary["best"] == best


SCRIPT = """
    import wandb
    writer = SummaryWriter(sys.argv[1])
    run = wandb.init()
    for start in map(int, sys.argv[2:]):
        for step in range(start, start + 10):
            train(writer, [step])
            wandb.log({"theirs": step}, step=step)
        run.summary["last"] = run.step
        writer.flush(), pause()
    wandb.finish()
    print(*(name for name in sys.modules if name.endswith((".sender", ".uploader", ".leader"))))
"""


def received(run, name):
    assert len(run.received) == len(run.rows)  # none has gone over another
    return Counter(step for found, step, _ in points(run.rows) if found == name)


def test_nothing_that_sends_rows_is_even_imported(program, server):
    job = program(SCRIPT, "logs", 0, fresh=True).wait_paused().resume().ends()
    assert (job.stdout.strip(), len(server.run.rows)) == ("", 10)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_uploader_process_dies_or_hangs(number, program, server):
    impatient = "\n    from tbshim._uploader_process import proxy; proxy._MAX_SILENT_SECONDS = 4"
    job = program(impatient + SCRIPT, "logs", 0, 10).wait_paused()
    wait_until(lambda: server.run.rows)
    (uploader := job.uploader_process()).send_signal(number)
    job.resume().wait_paused().resume().ends()
    assert received(server.run, "loss") == received(server.run, "theirs") == Counter(range(20))
    assert (server.run.exit_code, server.run.summary["last"], job.warned()) == (0, 19, [])
    assert is_gone(uploader)


def test_attempts_in_dated_folders_share_one_uploader(program, server, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "named"), monkeypatch.setenv("WANDB_RESUME", "allow")
    monkeypatch.setenv("TBSHIM_SERVER_LAG", "3")
    killed = program(SCRIPT, "monday", 0, 10).wait_paused()
    wait_until(lambda: server.run.rows)
    killed.resume().wait_paused().process.kill()
    restarted = program(SCRIPT, "tuesday", 20).wait_paused().resume().ends()
    wait_until(
        lambda: (
            not uploader_processes(killed.process.pid) + uploader_processes(restarted.process.pid)
        )
    )
    assert received(server.run, "loss") == received(server.run, "theirs") == Counter(range(30))
    assert server.run.exit_code == 0


def test_a_second_uploader_process_serves_a_run_in_another_core(logs, server):
    wandb.init(id="theirs")
    apart = WandBConfig(uploader="process", run_id="apart")
    with SummaryWriter(logs / "a") as joined, SummaryWriter(logs / "b", config=apart) as other:
        joined.add_scalar("loss", 0.25, 1), other.add_scalar("loss", 0.5, 2)
        assert joined.url != other.url
    wandb.finish()
    stored = {name: points(run.rows) for name, run in server.runs.items()}
    assert stored == {"theirs": losses([1]), "apart": losses([2])}


@pytest.mark.parametrize("mode", ["wrap", " Redirect", "off"])
def test_the_console(mode, program, server, monkeypatch):
    monkeypatch.setenv("WANDB_CONSOLE", mode)
    source = f"""
        print("too early")
        writer = SummaryWriter("logs")
        print("the key is {KEY}"), print("10%\\r100%", file=sys.stderr)
        os.system("echo from a child")
        train(writer, range(2))
        assert "wandb" not in sys.modules or {mode != "wrap"}
        print("unfinished", end="")
    """
    job = program(source, fresh=mode == "wrap").ends()  # only a fresh one starts without wandb
    assert KEY in job.stdout and "from a child" in job.stdout and "unfinished" in job.stdout
    texts = ["too early", "the key is [redacted]", "100%", "10%", "from a child", "unfinished"]
    sent = [text for text in texts if text in output(server.run)]
    assert (
        sent
        == {
            "wrap": ["the key is [redacted]", "100%", "unfinished"],
            " Redirect": ["the key is [redacted]", "100%", "from a child", "unfinished"],
            "off": [],
        }[mode]
    )
    written = [path.read_bytes() for path in Path("logs").rglob("*") if path.is_file()]
    assert not any(KEY.encode() in content for content in written + server.bodies)


def test_output_is_not_captured_twice_for_the_scripts_run(program, server, monkeypatch):
    monkeypatch.setenv("WANDB_CONSOLE", "wrap")
    source = """
        import wandb
        writer = SummaryWriter("logs")
        print("before")
        wandb.init()
        print("after")
        train(writer, range(2))
    """
    program(source, fresh=True).ends()  # wandb wraps the output when it is imported
    assert [output(server.run).count(text) for text in ("before", "after")] == [1, 1]

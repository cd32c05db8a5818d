"""Several processes on one folder, and a script whose `wandb.init` comes again at a restart."""

import pytest
import wandb
from conftest import uploader_processes
from jobs import records
from readback import counts, leases_held, losses, points, status_here, sync_here, wait_until
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from tbshim import SummaryWriter, WandBConfig

MEGATRON = """
    import wandb
    writer = SummaryWriter("logs")
    start, name = int(sys.argv[1]), sys.argv[2]
    wandb.init(project="p", name=name, config={"start": start}, **eval(sys.argv[3]))
    wandb.config.update({"later": start})
    for step in range(start, start + 5):
        if wandb.run.disabled:  # then the folder gets nothing before the writer's first point
            train(writer, [step])
        wandb.log({"theirs": step, "nested": {"a": step}}, step=step)
        if not wandb.run.disabled:
            train(writer, [step])
    wandb.finish()
"""
TRAINER = """
    config = WandBConfig(name="train", config={"lr": 1}, **eval(sys.argv[1]))
    writer = SummaryWriter("logs", config=config)
    train(writer, range(int(sys.argv[2]), int(sys.argv[2]) + 5))
    writer.flush_all(), writer.flush(), writer.url
    if "run" in sys.argv:
        writer.run
    pause()
    train(writer, [int(sys.argv[2]) + 5])
    sys.exit(3 if "fails" in sys.argv else 0)
"""


def series(run, name):
    return [point for point in points(run.rows) if point[0] == name]


def evaluate(writer, steps):
    for step in steps:
        writer.add_scalar("eval", step / 4, step)
    writer.flush_all()
    return [("eval", step, step / 4) for step in steps]


@pytest.mark.parametrize("how", ["requeued", "fixed id", "any name", "offline", "disabled"])
def test_a_restart_continues_the_run_of_the_scripts_init(how, program, server, logs, monkeypatch):
    arguments = {"id": "fixed", "resume": "allow"} if how == "fixed id" else {}
    with monkeypatch.context() as job:
        if how in ("offline", "disabled"):
            job.setenv("WANDB_MODE", how)
        first = program(MEGATRON, 0, "n", arguments).ends()
        if how in ("requeued", "offline", "disabled"):
            job.setenv("SLURM_RESTART_COUNT", "1")
        if how == "any name":
            job.setenv("WANDB_RESUME", "allow")
        source = (
            MEGATRON.replace('"later": start}', '"later": start}, True') if arguments else MEGATRON
        )
        second = program(source, 3, "other" if how == "any name" else "n", arguments).ends()
    assert sync_here(logs) == 0
    steps = [*range(5), *range(3, 8)]
    assert series(server.run, "loss") == losses(steps)
    assert series(server.run, "theirs") == [("theirs", step, step) for step in steps]
    assert server.run.config == {"start": 3, "later": 3}
    assert server.run.fields["displayName"] == ("other" if how == "any name" else "n")
    axes = {name.removesuffix("*"): axis for name, axis in server.run.axes.items()}
    assert axes["theirs"] == axes["nested"] == "global_step"
    expected = ["gone back", "start from 0 to 3"] * (how != "disabled")
    expected += ["init continues run"] * (how in ("requeued", "offline"))
    assert (first.warned(), len(second.warned())) == ([], len(expected))
    assert all(second.warned(text) for text in expected)


@pytest.mark.parametrize("reason", ["never", "no resume", "project", "deleted", "second init"])
def test_when_the_scripts_init_makes_a_new_run(reason, logs, server, warned, program):
    program(MEGATRON, 0, "n", {}).ends()
    (first,) = server.runs
    arguments = {"project": "p", "name": "n"}
    if reason in arguments:
        arguments[reason] = "other"
    arguments["resume"] = {"never": "never", "no resume": None}.get(reason, "allow")
    server.deleted.add(first) if reason == "deleted" else None
    with SummaryWriter(logs) as writer:
        if reason == "second init":
            wandb.init(project="unrelated").finish()
        run = wandb.init(**arguments, config={"start": 0})
        evaluate(writer, [1])
    run.finish()
    assert (run.id != first, len(server.runs[run.id].rows)) == (True, 1)
    assert warned() == warned(f"restart of run {first}, set WANDB_RESUME=allow")
    assert bool(warned()) == (reason == "no resume")
    assert not leases_held(logs)


NVIDIAS = """
    import wandb, torch
    writer, start = SummaryWriter("logs"), int(sys.argv[1])
    wandb.init(project="p", name="n", config={"lr": 1, "dtype": torch.half, "hook": lambda: 0},
               resume="allow")
    for name in range(12):
        writer.add_text(f"argument{name}", str(start))
    writer.flush(), start or pause()
    train(writer, range(start, start + 5))
"""


def test_a_trainer_that_resumes_keeps_its_run_though_an_evaluator_logs_first(program, server, logs):
    first = program(NVIDIAS, 0).wait_paused()
    with SummaryWriter(logs, config=WandBConfig(name="eval")) as writer:
        expected = evaluate(writer, [0])
    first.resume().ends(), program(NVIDIAS, 5).ends()
    assert sorted(points(server.run.rows)) == expected + losses(range(10))
    assert server.run.fields["displayName"] == "n"


@pytest.mark.parametrize("ending", ["wandb.finish(1)", "1 / 0"])
def test_an_evaluators_own_init_changes_no_name_config_or_status(ending, program, server):
    program(TRAINER, {}, 0).wait_paused().resume().ends()
    source = f"""
        import wandb
        writer = SummaryWriter("logs")
        run = wandb.init(name="eval", config={{"lr": 2, "shots": 5}}, resume="allow")
        writer.add_scalar("eval", run.config["lr"], 3)
        {ending}
    """
    job = program(source).ends(int("/" in ending))
    wait_until(lambda: not uploader_processes(job.process.pid))
    assert (server.run.fields["displayName"], server.run.config) == ("train", {"lr": 1, "shots": 5})
    assert (series(server.run, "eval"), server.run.exit_code) == ([("eval", 3, 2)], 0)


def test_an_init_before_the_writer_is_told_how_to_continue(logs, server, warned, program):
    program(MEGATRON, 0, "n", {}).ends()
    (first,) = server.runs
    with wandb.init(project="p", name="n"), SummaryWriter(logs) as writer:
        evaluate(writer, [1])
    (warning,) = warned()
    assert f"run {first} next time, build the writer first" in warning


def test_an_init_waits_for_the_uploader_process_of_the_job_before(logs, server, program):
    job = program(TRAINER, {"project": "p"}, 0).wait_paused()
    uploader = job.uploader_process()
    server.upload_fault = 500
    job.process.kill()
    wait_until(lambda: "FINISHING" in leases_held(logs).values())
    server.upload_fault = None
    with SummaryWriter(logs) as writer, wandb.init(project="p", name="train", resume="allow"):
        assert not any(
            b'"process": [%d' % uploader.pid in p.read_bytes() for p in records(logs, "*.lease")
        )
        expected = evaluate(writer, [5])
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(5)) + expected, 1)


def test_an_evaluator_joins_the_run_and_outlives_a_trainer_that_fails(
    program, server, logs, monkeypatch, warned
):
    trainer = program(TRAINER, {"uploader": "thread"}, 100, "fails").wait_paused()
    monkeypatch.setenv("WANDB_NAME", "eval"), monkeypatch.setenv("WANDB_JOB_TYPE", "eval")
    config = WandBConfig(config={"lr": 2, "shots": 5})
    with SummaryWriter(logs, config=config) as writer, TorchWriter(logs) as theirs:
        expected = evaluate(writer, [110])
        assert writer.url.endswith(*server.runs)
        theirs.add_scalar("torch", 1.0, 20), theirs.add_scalar("torch", 1.0, 21), theirs.flush()
        wait_until(lambda: series(server.run, "eval") and series(server.run, "torch"))
        assert counts(writer) == ["running", 1, 0, 0]
        trainer.resume().ends(3)
        expected += evaluate(writer, [130])
        wait_until(lambda: series(server.run, "eval") == expected)
        writer.finish()
    assert series(server.run, "loss") == losses(range(100, 106))
    assert (server.run.fields["displayName"], server.run.fields.get("jobType")) == ("train", None)
    assert (server.run.config, server.run.exit_code) == ({"lr": 1, "shots": 5}, 3)
    assert (status_here(logs), warned(), trainer.warned()) == ([("failed", 10, 0)], [], [])


def test_a_requeued_trainer_continues_while_the_evaluator_lives(program, server, logs):
    first = program(TRAINER, {}, 0).wait_paused()
    with SummaryWriter(logs) as writer:
        expected = evaluate(writer, [1])
        wait_until(lambda: series(server.run, "eval"))
        first.kill()
        program(TRAINER, {}, 5).wait_paused().resume().ends()
        writer.finish()
    assert sorted(points(server.run.rows)) == expected + losses(range(11))
    assert (server.run.exit_code, status_here(logs)) == (0, [("finished", 12, 0)])


@pytest.mark.parametrize("need", ["writer.run", "early init", "late init"])
def test_a_process_that_needs_the_run_gets_it(need, program, server, logs):
    trainer = program(TRAINER, {}, 0).wait_paused()
    writer, arguments = SummaryWriter(logs), {"name": "eval", "config": {"lr": 2, "shots": 5}}
    run = wandb.init(**arguments, resume="allow") if need == "early init" else None
    expected = evaluate(writer, [1])
    run = run or (writer.run if need == "writer.run" else wandb.init(**arguments))
    run.log({"theirs": 1}, step=1)
    assert run.config["lr"] == (1 if need == "writer.run" else 2)
    trainer.resume().ends()
    writer.close(), wandb.finish()
    assert sorted(points(server.run.rows)) == [*expected, *losses(range(6)), ("theirs", 1, 1)]
    assert (server.run.fields["displayName"], server.run.config["lr"]) == ("train", 1)
    assert (trainer.warned(), leases_held(logs)) == ([], {})


@pytest.mark.parametrize("need", ["writer.run", "init"])
def test_if_both_need_the_run_the_later_gets_its_own(need, program, server, logs, warned):
    trainer = program(TRAINER, {}, 0, "run").wait_paused()
    with SummaryWriter(logs) as writer:
        run = wandb.init(name="train", resume="allow") if need == "init" else writer.run
        expected = evaluate(writer, [1])
    wandb.finish(), trainer.resume().ends()
    assert points(server.runs.pop(run.id).rows) == expected
    assert points(server.run.rows) == losses(range(6))
    assert len(warned()) == len(warned("has its own W&B run")) == 1


def test_an_evaluator_in_another_folder_names_the_live_run(program, server, tmp_path):
    trainer = program(TRAINER, {}, 0).wait_paused()
    with SummaryWriter(
        tmp_path / "eval", config=WandBConfig(run_id=next(iter(server.runs)))
    ) as writer:
        expected = evaluate(writer, [1])
    wait_until(lambda: series(server.run, "eval"))
    trainer.resume().ends()
    assert sync_here(tmp_path) == 0
    assert sorted(points(server.run.rows)) == expected + losses(range(6))
    assert server.run.fields["displayName"] == "train"


@pytest.mark.parametrize("mode", ["offline", "online"])
def test_one_id_with_a_folder_for_each_job(mode, server, logs):
    for job in range(3):
        with SummaryWriter(logs / f"job{job}", config=WandBConfig(run_id="a", mode=mode)) as writer:
            evaluate(writer, range(5 * job, 5 * job + 5))
    assert sync_here(logs) == 0
    assert points(server.run.rows, "_step") == [("eval", step, step / 4) for step in range(15)]
    assert mode == "offline" or server.run.fields["displayName"] == "job0"


def test_a_folder_that_is_renamed_under_a_live_writer(program, server, logs, tmp_path):
    trainer = program(TRAINER, {}, 0).wait_paused()
    old = logs.rename(tmp_path / "old")
    assert sync_here(old) == 1
    trainer.resume().ends()
    assert sync_here(old) == sync_here(tmp_path) == 0
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(6)), 0)


def test_16_ranks_give_one_run_one_core_and_one_warning(program, server, logs):
    source = """
        import psutil, wandb
        go, ready = os.pipe(), os.pipe()
        for rank in range(16):
            if os.fork() == 0:
                os.close(go[1])
                os.environ.update(RANK=str(rank), WORLD_SIZE="16")
                writer = SummaryWriter("logs", config=WandBConfig(project="p", standby=False))
                writer.add_scalar("loss", rank, 0)
                writer.flush(), os.write(ready[1], b"."), os.read(go[0], 1)
                writer.close()
                os._exit(0)
        assert len([os.read(ready[0], 1) for _ in range(16)]) == 16
        pause()
        family = psutil.Process().children(recursive=True)
        print(sum(process.name() == "wandb-core" for process in family))
        os.close(go[1])
        assert not any(os.wait()[1] for _ in range(16))
    """
    job = program(source).wait_paused()
    wait_until(lambda: server.runs and len(server.run.rows) >= 12 and job.warned())
    assert job.resume().ends().stdout == "1\n"
    assert sorted(points(server.run.rows)) == [("loss", 0, rank) for rank in range(16)]
    assert (len(job.warned()), len(job.warned("TBSHIM_RANK")), server.run.exit_code) == (1, 1, 0)
    assert not leases_held(logs)


CELL = """
    from tbshim import SummaryWriter
    writers = []
    for steps in (range(5), range(3)):
        writers.append(writer := SummaryWriter("logs"))
        if sys.argv[1] == "url":
            assert writer.url
        train(writer, steps)
        if sys.argv[1] == "closed":
            writer.close()
"""


@pytest.mark.parametrize("how", ["closed", "left open", "url"])
def test_a_cell_that_is_run_again_gets_another_run(how, program, server, logs):
    done = program(CELL, how).ends()
    held = [(points(run.rows), run.exit_code) for run in server.runs.values()]
    assert held == [(losses(range(5)), 0), (losses(range(3)), 0)]
    assert len(done.warned()) == len(done.warned("logs from the first step again")) == 1
    assert [run[2] for run in status_here(logs)] == [0, 0]


@pytest.mark.parametrize(
    ("before", "second_step", "runs", "mode"),
    [
        ("writer.url", 0, 2, "online"),
        ("writer.url", 5, 1, "online"),
        ("writer.run", 0, 1, "online"),
        ("writer.run", 0, 1, "disabled"),
        ("wandb.init()", 5, 2, "online"),
        ("wandb.init()", 5, 2, "disabled"),
    ],
)
def test_what_a_job_asks_before_any_step(before, second_step, runs, mode, program, server, logs):
    source = f"""
        import wandb
        os.environ["WANDB_MODE"] = "{mode}"
        writer = SummaryWriter("logs")
        {before}
        train(writer, range(int(sys.argv[1]), int(sys.argv[1]) + 5))
    """
    program(source, 0).ends(), program(source, second_step).ends()
    assert (sync_here(logs), len(server.runs)) == (0, runs)
    assert sum(len(run.rows) for run in server.runs.values()) == 10

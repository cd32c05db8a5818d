"""The script's own wandb calls keep working, in whatever order they come."""

import random
import signal
from collections import Counter

import pytest
import torch
import wandb
from readback import losses, named, points, status_here, sync_here, wait_until
from torch.utils.tensorboard import FileWriter

from tbshim import SummaryWriter, WandBConfig
from tbshim._upload.claim import WriterClaim
from tbshim._wandb import sdk


def train(writer, steps):
    for step in steps:
        writer.add_scalar("loss", step / 4, step)


def test_a_stray_401_breaks_no_call_on_the_writers_run(logs, server, warned):
    with SummaryWriter(logs) as writer:
        first, log = writer.run, wandb.log
        server.uploads_to_refuse, step = 1, 0
        while not server.run.rows or step < 3:  # until the uploader process has taken over
            train(writer, [step])
            log({"a": step}, step=step), first.log({"b": step}, step=step)
            wandb.config.update({"step": step}, allow_val_change=True)
            wandb.run.summary["last"], _ = step, wandb.define_metric("a")
            writer.flush()
            step += 1
            wait_until(lambda n=step: writer.stats()["wandb"]["pending"] < 30 or warned())
        first.summary["after"] = 1
        assert writer.run is first
    expected = losses(range(step)) + [(name, n, n) for name in "ab" for n in range(step)]
    assert sorted(points(server.run.rows)) == sorted(expected)
    stored = server.run.summary["last"], server.run.config["step"], server.run.summary["after"]
    assert stored == (step - 1, step - 1, 1)


def test_a_refused_run_leaves_the_scripts_other_run_alone(logs, server, warned):
    theirs = wandb.init(reinit="create_new")
    with SummaryWriter(logs, config=WandBConfig(run_id="absent", resume="must")) as writer:
        train(writer, range(3))
        assert (writer.run, len(warned("W&B refused the run"))) == (None, 1)
    theirs.log({"a": 1})
    theirs.finish()
    assert (server.run.rows[0]["a"], server.run.exit_code) == (1, 0)


def test_finish_on_a_disabled_run_takes_any_keyword_as_without_tbshim(logs):
    run = wandb.init(mode="disabled")
    with SummaryWriter(logs) as writer:
        train(writer, range(3))
        run.finish(quiet=True)
    assert wandb.run is None


def test_an_init_that_cannot_continue_the_run_withdraws_its_request_to_lead(
    logs, server, warned, monkeypatch
):
    claims, try_to_lead = [], WriterClaim.try_to_lead

    def fail_after_the_request(claim):
        try_to_lead(claim).release()
        assert claim.has_requested_lead
        claims.append(claim)
        raise OSError("the disk has failed")

    monkeypatch.setattr(WriterClaim, "try_to_lead", fail_after_the_request)
    with SummaryWriter(logs), wandb.init():
        assert [claim.has_requested_lead for claim in claims] == [False]
    assert len(warned("wandb.init cannot continue this folder's run")) == 1


@pytest.mark.parametrize("reinit", ["default", "create_new"])
def test_a_close_that_times_out_leaves_the_scripts_wandb_core_running(reinit, program, server):
    source = """
        import atexit, wandb
        run = wandb.init(id="theirs", reinit=sys.argv[1])
        atexit.register(lambda: (pause(), run.log({"last": 1}), run.finish(), print("done")))
        writer = SummaryWriter("logs", config=WandBConfig(close_timeout=1))
        while not writer.run:  # each read waits only for `close_timeout`
            pass
        pause()
        train(writer, range(3000))
        writer.close()
    """
    job = program(source, reinit).wait_paused()
    (core := job.core()).send_signal(signal.SIGSTOP)
    job.resume().wait_paused()
    assert job.warned("ran out")
    core.send_signal(signal.SIGCONT)
    assert job.resume().ends().stdout.endswith("done\n"), job.stderr
    assert any("last" in row for row in server.runs["theirs"].rows)


@pytest.mark.parametrize("has_next_begun", [False, True])
def test_ending_a_run_that_was_torn_down_leaves_the_scripts_next_run(has_next_begun, server):
    torn_down = wandb.init(id="theirs", reinit="create_new")
    wandb.teardown()
    session = wandb.sdk.wandb_setup.singleton()
    if has_next_begun:
        wandb.init(id="theirs", resume="allow")
    with pytest.raises(Exception, match="teardown"):
        sdk.finish(torn_down, 1)
    assert wandb.setup() is session
    run = wandb.run or wandb.init(id="theirs", resume="allow")
    run.log({"a": 1})
    run.finish()
    assert (server.run.rows[0]["a"], server.run.exit_code) == (1, 0)


def test_an_uploader_that_gives_up_leaves_a_run_that_the_script_is_finishing(server):
    def give_up_first():
        sdk.finish(run, 1)  # the run takes no more rows by now, just like a dead one
        upload_the_rest()

    run = wandb.init()
    run.log({"last": 1})
    upload_the_rest, run._on_finish = run._on_finish, give_up_first
    run.finish()
    assert (server.run.rows[0]["last"], server.run.exit_code) == (1, 0)


@pytest.mark.parametrize("starter", ["script", "variable"])
def test_a_shared_run(starter, logs, server, monkeypatch, warned):
    monkeypatch.setenv("WANDB_RUN_ID", "shared")
    for steps in (range(5), range(5, 10)):
        wandb.init(mode="shared") if starter == "script" else monkeypatch.setenv(
            "WANDB_MODE", "Shared"
        )
        with SummaryWriter(logs) as writer:
            train(writer, steps)
            wandb.log({"theirs": steps.start})
        wandb.finish(), writer.finish()
    monkeypatch.delenv("WANDB_MODE", raising=False)
    assert sync_here(logs) == 0
    assert named(server.run.rows, "loss") == losses(range(10))
    assert (len(named(server.run.rows, "theirs")), server.run.exit_code, warned()) == (2, 0, [])


@pytest.mark.parametrize("asker", ["script", "variable"])
@pytest.mark.parametrize("how", ["resume_from", "fork_from"])
def test_a_rewind_or_a_fork_is_kept(how, asker, logs, server, monkeypatch):
    with SummaryWriter(logs, config=WandBConfig(run_id="first")) as writer:
        train(writer, range(10))
    wandb.teardown()
    if asker == "script":
        wandb.init(**{how: "first?_step=4"})
    else:
        monkeypatch.setenv(f"WANDB_{how.upper()}", "first?_step=4")
    with SummaryWriter(logs) as writer:
        train(writer, range(5, 7))
    train(writer, [7])  # starting the run again must not cut it again
    writer.finish(), wandb.finish(), wandb.teardown()
    assert sync_here(logs) == 0
    stored = [points(run.rows, "_step") for run in server.runs.values()]
    forked = [losses(range(10)), losses(range(5, 8))]
    assert (stored, server.rewinds) == (
        ([losses(range(8))], 1) if how == "resume_from" else (forked, 0)
    )


@pytest.mark.parametrize("order", ["init first", "point first", "url first", "run first"])
def test_the_scripts_init_applies_in_any_order(order, logs, server, warned):
    given = {"name": "x", "tags": ["t"], "notes": "n", "group": "g", "config": {"lr": 0.1}}
    given |= {"dir": logs / "theirs", "settings": wandb.Settings(x_label="theirs")}
    writer = SummaryWriter(logs)
    run = wandb.init(**given) if order == "init first" else None
    train(writer, [0])
    before = writer.run if order == "run first" else None
    _ = writer.url if order == "url first" else None
    run = run or wandb.init(**given)
    assert wandb.init() is wandb.run is writer.run is run
    assert (run.dir.startswith(str(logs / "theirs")), run.settings.x_label) == (True, "theirs")
    train(writer, [1])
    writer.close()
    (before or run).log({"after": 1}, step=2)  # the run is the script's now
    wandb.finish()
    labels = [server.run.fields[name] for name in ("displayName", "tags", "notes", "groupName")]
    assert (labels, server.run.config, warned()) == (["x", ["t"], "n", "g"], {"lr": 0.1}, [])
    assert points(server.run.rows) == [*losses(range(2)), ("after", 2, 1)]


@pytest.mark.parametrize(
    ("other", "has_started"),
    [
        ({"project": "other"}, True),
        ({"entity": "us"}, False),
        ({"id": "mine"}, True),
        ({"id": "mine"}, False),
    ],
)
def test_the_writer_moves_to_the_run_that_the_script_names(
    other, has_started, logs, server, warned
):
    steps_before = 5 if has_started else 1  # one step alone starts no run
    with SummaryWriter(logs, config=WandBConfig(config={"a": 1})) as writer:
        train(writer, range(steps_before))
        if has_started:
            assert writer.url
            wait_until(lambda: server.run.rows)
        run = wandb.init(**other)
        train(writer, range(steps_before, 10))
        assert writer.run is run
    wandb.finish()
    assert sync_here(logs) == 0
    moved = server.runs.pop(run.id)
    assert (points(moved.rows, "_step"), moved.config) == (losses(range(10)), {"a": 1})
    assert [run.exit_code for run in server.runs.values()] == [0] * has_started
    assert len(warned()) == len(warned("moves to the script's run")) == has_started


def test_the_scripts_init_works_while_the_writers_run_is_refused(logs, server, warned):
    with SummaryWriter(logs, config=WandBConfig(run_id="absent", resume="must")) as writer:
        train(writer, range(3))
        wait_until(lambda: warned("refused"))
        wandb.init(id="absent")
    wandb.finish()
    assert points(server.run.rows) == losses(range(3))


@pytest.mark.parametrize("starter", ["script", "writer"])
def test_what_the_script_does_to_the_run_is_kept(starter, logs, server):
    if starter == "script":
        wandb.init()
    with SummaryWriter(logs) as writer:
        run = writer.run
        writer.add_scalar("acc", 0.7, 2)
        run.summary["acc"] = 0.9
        run.summary["later"] = 1.0
        writer.add_scalar("later", 2.0, 2)
        writer.add_hparams({"lr": 0.1}, {"score": 1})
        wandb.config.update({"lr": 0.2}, allow_val_change=True)
        run.summary["score"] = 5
        wandb.define_metric("val/*", step_metric="epoch")
        writer.add_scalar("val/loss", 1.0, 3)
        wandb.log({"reward": 7})
        assert (run.summary["acc"], run.summary["reward"]) == (0.9, 7)
    wandb.finish()
    for _ in range(2):
        assert [server.run.summary[name] for name in ("acc", "later", "score")] == [0.9, 2, 5]
        assert (server.run.config, server.run.axes["val/*"]) == ({"lr": 0.2}, "epoch")
        assert "val/loss" not in server.run.axes
        assert sync_here(logs) == 0


def test_a_definition_from_before_the_writer_is_kept(logs, server):
    wandb.init().define_metric("loss", step_metric="epoch")
    with SummaryWriter(logs) as writer:
        train(writer, [1])
    wandb.finish()
    assert server.run.axes["loss"] == "epoch"


@pytest.mark.parametrize("scalar_first", [False, True])
def test_every_row_of_watch_arrives(scalar_first, logs, server):
    wandb.init()
    wandb.watch(model := torch.nn.Linear(2, 1), log_freq=1)
    with SummaryWriter(logs) as writer:
        for step in range(20):
            train(writer, [step] if scalar_first else [])
            model(torch.ones(2)).backward()
            train(writer, [] if scalar_first else [step])
    wandb.finish()
    (key,) = (name for name in server.run.rows[0] if name.endswith("weight"))  # wandb numbers it
    stored = [(row["_step"], row["loss"], row[key]["_type"]) for row in server.run.rows]
    assert stored == [(step, step / 4, "histogram") for step in range(20)]


@pytest.mark.parametrize("starter", ["script", "writer"])
def test_writers_dropped_on_one_folder_share_its_run(starter, program, server):
    source = """
        import wandb
        if sys.argv[1] == "script":
            wandb.init()
        for start in (0, 10, 20):
            train(SummaryWriter("logs"), range(start, start + 10))
    """
    assert not program(source, starter).ends().warned()
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(30)), 0)


@pytest.mark.parametrize("order", ["init first", "val first", "init last", "disabled"])
def test_a_second_folder_joins_the_scripts_run(order, logs, server):
    mode = "disabled" if order == "disabled" else None
    run = None if order == "init last" else wandb.init(name="n", mode=mode, config={"a": 1})
    config = WandBConfig(mode=mode)
    writers = [SummaryWriter(logs / name, config=config) for name in ("train", "val")]
    for step in range(5):
        for writer in writers[:: -1 if order == "val first" else 1]:
            writer.add_scalar("loss", float(step + 10 * writers.index(writer)), step)
        run = run or wandb.init(name="n", config={"a": 1})
        wandb.log({"theirs": step}, step=step)
    run.summary["best"] = 3
    wandb.finish()
    if mode is None:
        del server.run.streams["wandb-history.jsonl"][2:]
    assert sync_here(logs / "val") == sync_here(logs) == 0
    stored = [
        (row["_step"], row["loss"], row["val/loss"], row["theirs"]) for row in server.run.rows
    ]
    assert stored == [(step, step, step + 10, step) for step in range(5)]
    run = server.run
    assert (run.fields["displayName"], run.config, run.summary["best"]) == ("n", {"a": 1}, 3)


def test_two_writers_in_each_trial_of_a_sweep_agent(program, server, logs):
    server.sweep_commands = [
        {"type": "run", "run_id": f"trial{n}", "args": {"lr": {"value": n}}} for n in range(2)
    ]
    source = """
        import wandb

        def trial():
            lr = wandb.init().config["lr"]
            for name in ("train", "val"):
                train(SummaryWriter(f"logs/{lr}/{name}"), [lr])

        wandb.agent("team/project/sweep", trial, count=2)
    """
    assert not program(source).ends().warned()
    stored = {name: sorted(points(run.rows)) for name, run in server.runs.items()}
    assert stored == {f"trial{n}": [("loss", n, n / 4), ("val/loss", n, n / 4)] for n in range(2)}
    # The agent tears wandb down after each trial, so the uploader process confirms the rows.
    wait_until(lambda: status_here(logs) == [("finished", 2, 0)] * 2)


def test_a_writer_that_logged_nothing_makes_no_run(program, server, logs):
    source = """
        SummaryWriter("logs/closed").close()
        idle, alone = SummaryWriter("logs/idle"), SummaryWriter("logs/alone")
        train(alone.tb_writer, [1])
        train(SummaryWriter("logs/used"), [1])
    """
    program(source).ends()
    assert (sync_here(logs), status_here(logs / "idle")) == (0, [])
    assert points(server.run.rows) == losses([1])


@pytest.mark.parametrize("ending", ["writer.finish()", "pass"])
def test_once_reopened_close_leaves_the_run_open(ending, program, server):
    source = f"""
        from tbshim._writer import closing
        writer = SummaryWriter("logs")
        for step in range(10):
            train(writer, [step])
            writer.close()
            closing._CLOSE_SECONDS = closing._STALLED_SECONDS = 0.2  # the outage comes next
            assert writer.stats()["tensorboard"]["pending"] == 0
            if step in (0, 9):
                pause()
        {ending}
    """
    job = program(source).wait_paused()
    server.run.exit_code = None
    server.set_fault("hang")
    job.resume().wait_paused()
    server.set_fault(None)
    wait_until(lambda: len(server.run.rows) == 10)
    assert server.run.exit_code is None
    job.resume().ends()
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(10)), 0)


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("raise", 2), ("sys.exit(5)", 5)])
def test_only_an_exit_that_ends_the_process_is_the_runs_status(ending, code, program, server):
    source = f"""
        train(SummaryWriter("logs"), [1])
        try:
            sys.exit(2)
        except SystemExit as error:
            assert error.code == 2
            {ending}
    """
    program(source).ends(code)
    assert server.run.exit_code == code


def test_a_patch_to_add_event_is_named_once(logs, warned, monkeypatch):
    monkeypatch.setattr(FileWriter, "add_event", lambda *_: None)
    with SummaryWriter(logs, config=WandBConfig(mode="disabled")) as writer:
        train(writer, range(3))
        writer.add_text("a", "b")
    assert len(warned("test_ownership has patched torch's FileWriter.add_event")) == 1


@pytest.mark.parametrize("seed", [0, 19, 58])
def test_shuffled_calls_put_each_value_in_one_run_once(seed, logs, server):
    rng = random.Random(seed)
    calls = ["init"] * 3 + ["finish"] * 2 + ["log", "summary", "train", "val"] * 8
    calls += ["fault", "start", "close", "flush"]
    rng.shuffle(calls)
    writers = {name: SummaryWriter(logs / name) for name in ("train", "val")}
    run, expected, summaries = None, [], {}
    for value, call in enumerate(calls):
        if call == "init":
            run = wandb.init()
        elif call == "finish":
            run = wandb.finish()
        elif call in writers:
            writers[call].add_scalar("loss", float(value), value)
            expected.append(value)
        elif call == "log" and run:  # without a run of its own, a script cannot log
            wandb.log({"theirs": value}, **rng.choice([{}, {"step": value}]))
            expected.append(value)
        elif call == "summary" and run:
            wandb.run.summary["best"] = summaries[run.id] = value
        elif call == "fault":
            server.uploads_to_refuse = 1
        elif call == "start":
            assert rng.choice([*writers.values()]).run
        elif call in ("close", "flush"):
            getattr(rng.choice([*writers.values()]), call)()
    for writer in writers.values():
        writer.finish()
    wandb.finish()
    server.uploads_to_refuse = 0

    for _ in range(2):
        assert sync_here(logs) == 0
        stored = Counter(v for run in server.runs.values() for _, _, v in points(run.rows))
        assert stored == Counter(expected)
        assert {
            i: r.summary["best"] for i, r in server.runs.items() if "best" in r.summary
        } == summaries

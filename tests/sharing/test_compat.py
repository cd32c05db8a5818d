"""The contract with wandb's private parts: each is there and works, and its absence is survived."""

from pathlib import Path

import numpy as np
import psutil
import pytest
import wandb
from launcher import preload_only_torch
from readback import KEY, losses, points, scalars, wait_until

from tbshim import SummaryWriter, WandBConfig
from tbshim._base.version import VERSION
from tbshim._wandb import compat, sdk
from tbshim._wandb.compat import Internal

OF_SESSION = ["REMOVE_ACTIVE_RUN", "LAST_ACTIVE_RUN", "ENVIRONMENT_CHANGED"]
OF_INTERFACE = ["PUBLISH", "ASSIGN", "EVENT_LOOP", "SOCKET"]
WITHOUT_SUBSTITUTE = [
    *("SET_GLOBAL_RUN", "UNSET_GLOBAL_RUN", "SESSION_CREDENTIALS", "NETRC_CREDENTIALS"),
    *("SETTINGS_FROM_VARIABLES", "SETTINGS_FROM_DICT", "REMOVE_ACTIVE_RUN"),
    *("LOG", "FINISH", "DEFINE_METRIC", "CONFIG_CALLBACK", "SUMMARY_CALLBACK", "SUMMARY_READER"),
    *("INTERFACE", "IS_FINISHED", "SETTINGS", "LOCAL_STEP", "CHARTS_TO_TABLES"),
    *("VALUES_TO_JSON", "ENCODE_JSON", "SUMMARY_WRITER"),
]


def train(writer, steps):
    for step in steps:
        writer.add_scalar("loss", step / 4, step)


def hide(monkeypatch, names):
    """Simulate a wandb that has renamed these parts."""
    for name in names:
        monkeypatch.setattr(Internal[name], "path", f"{Internal[name].path}_gone")


def test_every_part_is_where_it_is_said_to_be(server):
    run = wandb.init()
    owners = dict.fromkeys(
        [*OF_SESSION, "SERVICE", "LOADED_SETTINGS", "LOADED_VARIABLES", "ACCOUNT_SETTINGS"],
        wandb.setup(),
    )
    owners |= dict.fromkeys(OF_INTERFACE, compat.find(Internal.INTERFACE, run))
    missing = []
    for part in Internal:
        try:
            compat.find(part, owners.get(part.name, run))
        except compat.MissingInternal:
            missing.append(part.name)
    assert missing == ["ACCESS_TOKEN", "ACCESS_TOKEN_IN_0_27"]  # test_wandb_settings.py uses them


def test_hiding_and_showing_a_run(server):
    run = sdk.start({"run_id": "ours", "root_dir": "."}, {})
    assert (wandb.run, compat.find(Internal.LAST_ACTIVE_RUN, wandb.setup())) == (None, None)
    compat.set_global_run(run)
    assert (wandb.run, wandb.log) == (run, run.log)
    assert [child.name() for child in psutil.Process().children()].count("wandb-core") == 1
    compat.set_global_run(None)
    assert wandb.run is None
    run.finish()


def test_a_runs_private_state(server):
    server.tail_share, server.lag = 1, 0
    run = wandb.init(id="a")
    assert not sdk.handle_of(run, True).may_have_definitions
    assert not compat.find(Internal.IS_ATTACHED, run)
    run.define_metric("loss"), run.log({"loss": 1}, step=4)
    assert sdk.handle_of(run, True).may_have_definitions
    assert compat.find(Internal.LOCAL_STEP, run) == 4
    assert not compat.has_finished_in_time(run)
    run.finish()
    assert compat.has_finished_in_time(run)
    run = wandb.init(id="a", resume="must")
    run.log({"loss": 1})
    assert sdk.next_step(run) == 6


def test_a_config_can_be_changed_freely_or_only_for_the_script(server):
    run = wandb.init(config={"a": 1, "b": 1})
    compat.allow_config_changes(run), compat.set_config_locally(run, {"b": 2})
    run.config.a = 2
    assert dict(run.config) == {"a": 2, "b": 2}
    run.finish()
    assert server.run.config == {"a": 2, "b": 1}


def test_a_detached_run_takes_calls_after_its_copy_has_finished(server):
    run = sdk.start({"run_id": "ours", "root_dir": "."}, {})
    run.log({"a": 1})
    compat.detach_for_finish(run).finish(3)
    run.config["late"] = run.summary["late"] = 1
    assert (len(server.run.rows), server.run.exit_code, compat.is_detached(run)) == (1, 3, True)


def test_rows_are_buffered_until_the_block_ends(server):
    run = wandb.init()
    with compat.rows_sent_together(run):
        assert "_publish" in vars(compat.find(Internal.INTERFACE, run))
        for step in range(5):
            run.log({"loss": step / 4}, step=step, commit=True)
    run.finish()
    assert points(server.run.rows, "_step") == losses(range(5))


def test_the_debug_log_names_a_fatal_upload_error_and_its_status(server):
    run = wandb.init()
    log = compat.latest_debug_log(".", run.id)
    assert log.fatal_upload_error() is None
    server.uploads_to_refuse = 1
    run.log({"a": 1})
    wait_until(log.fatal_upload_error)
    assert "401" in log.fatal_upload_error()


def test_a_long_key_gets_a_short_file_name(server):
    run = wandb.init()
    key, image = "k" * 300, np.zeros((2, 2, 3), np.uint8)
    for value in (wandb.Image(image), [wandb.Image(image), wandb.Image(image + 1)]):
        assert compat.as_json(run, key, value, step=0).keys() == {key}
    assert len(list(Path(run.dir).glob(f"media/images/{'k' * 128}_*"))) >= 2


def test_the_mode_argument_overrides_offline_mode(spawn, server, logs, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    with SummaryWriter(logs) as writer:
        train(writer, range(3))
    # wandb applies settings in the order of a set. With this seed, the mode comes late.
    monkeypatch.setenv("PYTHONHASHSEED", "5")
    assert not spawn("-m", "tbshim", "sync", logs, "--mode", "online", fresh=True).ends().warned()
    assert points(server.run.rows) == losses(range(3))


def test_stored_keys_are_found_by_host():
    (Path.home() / ".netrc").write_text(f"machine 127.0.0.1:7 login user password {KEY}\n")
    assert compat.stored_key("http://127.0.0.1:7") == KEY
    assert not compat.stored_key("http://127.0.0.1:8")


@pytest.mark.parametrize("is_hidden", [False, True], ids=["private", "public"])
def test_what_has_a_public_substitute_works_either_way(
    is_hidden, logs, server, monkeypatch, warned
):
    if is_hidden:
        hide(monkeypatch, {part.name for part in Internal} - set(WITHOUT_SUBSTITUTE))
    with SummaryWriter(logs) as writer:
        train(writer, range(3))
        assert writer.run
        run = wandb.init(name="n", tags=["t"], config={"a": 1, "b": 2}, config_exclude_keys=["b"])
        (file := Path(run.dir, "media", "lost.png")).parent.mkdir()
        file.write_bytes(b"png")
        compat.upload_file(run, "media/lost.png")
        wandb.log({"image": wandb.Image(np.zeros((2, 2, 3), np.uint8))}, step=2)
    wandb.finish()
    stored = server.run
    assert [point for point in points(stored.rows) if point[0] == "loss"] == losses(range(3))
    assert (stored.fields["displayName"], stored.fields["tags"], stored.config) == (
        "n",
        ["t"],
        {"a": 1},
    )
    assert {"media/lost.png", stored.rows[2]["image"]["path"]} <= stored.files.keys()
    assert warned() == []


@pytest.mark.parametrize("name", WITHOUT_SUBSTITUTE)
def test_without_any_other_part_the_event_files_are_complete(
    name, logs, server, monkeypatch, warned
):
    hide(monkeypatch, [name])
    wandb.init()
    with SummaryWriter(logs) as writer:
        train(writer, range(3))
        wandb.log({"theirs": 1})
    wandb.finish()
    (warning,) = warned()
    assert f"wandb {wandb.__version__} has no " in warning
    assert f"_gone, which tbshim {VERSION} uses" in warning
    assert scalars(logs) == losses(range(3))
    assert points(server.run.rows) == [("theirs", None, 1)]


def test_a_part_that_a_run_of_our_own_lacks(logs, server, monkeypatch, warned):
    with monkeypatch.context() as patch:
        hide(patch, ["SUMMARY_CALLBACK"])
        with SummaryWriter(logs, config=WandBConfig(uploader="thread")) as writer:
            train(writer, range(3))
            assert writer.run is None
        assert len(warned("summary._update_callback_gone, which tbshim")) == 1
    assert points(server.run.rows) == losses(range(3))


def test_a_name_that_is_really_gone(program, server, sync):
    source = """
        import wandb.sdk.wandb_init
        del wandb.sdk.wandb_init._set_global_run
        train(SummaryWriter("logs", config=WandBConfig(uploader="thread")), range(3))
    """
    done = program(source).ends()
    assert (
        len(done.warned()) == len(done.warned("has no wandb.sdk.wandb_init._set_global_run")) == 1
    )
    sync("logs").ends()
    assert scalars("logs") == points(server.run.rows) == losses(range(3))


def test_a_wandb_that_cannot_be_imported(program, monkeypatch):
    preload_only_torch(monkeypatch)
    Path("wandb.py").write_text("raise ImportError('broken')")
    source = "train(SummaryWriter('logs'), range(3))"
    assert len(program(source).ends().warned("only event files are written")) == 1
    assert scalars("logs") == losses(range(3))

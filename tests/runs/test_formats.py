"""Folders of earlier releases keep opening, and those of later ones are left alone."""

import json
import shutil

import pytest
from readback import REPOSITORY, offline_run, points, scalars, status_here, sync_here
from standin import StoredRun
from tensorboard.backend.event_processing import io_wrapper

from tbshim import SummaryWriter, WandBConfig

WRITTEN = sorted(
    [("train/loss", step, step / 4) for step in range(20)]
    + [("pair/a", step, step) for step in range(20)]
    + [("warm.up", step, 1.0) for step in range(5)]
)


NAMES = {1: "format one", 2: "format two", 3: "format three", 4: "format four"}


def restore(version, case, logs, server):
    source = REPOSITORY / "tests" / "data" / f"format{version}" / case
    shutil.copytree(source / "logs", logs)
    if not case.startswith("offline"):
        stored = json.loads((source / "server.json").read_text())
        run = StoredRun("old", {"displayName": NAMES[version]})
        server.runs[stored.get("id", f"v{version}")] = run
        run.streams["wandb-history.jsonl"] = stored["history"]
        run.streams["wandb-summary.json"] = stored["summary"]
        if not case.endswith("killed"):
            run.exit_code = 0
        run.raw_config = {name: {"value": value} for name, value in stored["config"].items()}


@pytest.mark.parametrize("way", ["restart", "sync"])
@pytest.mark.parametrize("ending", ["finished", "killed"])
@pytest.mark.parametrize("mode", ["online", "offline"])
@pytest.mark.parametrize("version", NAMES)
def test_an_old_folder_continues_its_run(version, mode, ending, way, logs, server):
    restore(version, f"{mode}-{ending}", logs, server)
    # Format 1 has no journal, which would say that its text was meant for the config alone.
    texts = [("lr", 0, "0.1")] if version == 1 else []
    expected = sorted(WRITTEN + texts) if mode == "offline" else WRITTEN
    if version == 4:
        expected = sorted([*WRITTEN, ("lr", 0, "0.1")])
    if way == "restart":
        with SummaryWriter(
            logs, config=WandBConfig(mode=mode, rename={"loss": "train/loss"})
        ) as writer:
            writer.add_scalar("loss", 1.0, 20)
        expected = sorted([*expected, ("train/loss", 20, 1.0)])
    else:
        assert sync_here(logs, "--mode", mode) == 0
    if mode == "offline":
        exported = points(offline_run(logs).rows)
        # What wandb had yet to write when it was killed is left to a sync.
        assert {*exported, *texts} == set(expected) or ending == "killed"
        assert len(set(exported)) == len(exported)
        assert offline_run(logs).ids == {f"v{version}"}
    assert sync_here(logs) == 0

    run = server.runs[f"v{version}"]
    assert sorted(points(run.rows)) == sorted(points(run.rows, "_step")) == expected
    assert (len(server.runs), run.project, run.fields["displayName"]) == (1, "old", NAMES[version])
    assert (run.config, run.exit_code) == ({"lr": 0.1}, int((ending, way) == ("killed", "sync")))
    is_untouched = version > 1 and (mode, ending, way) == ("online", "finished", "sync")
    assert (server.operations["UpsertBucket"] == 0) == is_untouched
    assert is_untouched or run.axes == {
        name.replace(".", "\\."): "global_step" for name, _, _ in expected + texts
    }
    assert json.loads((logs / "tbshim.json").read_text())["version"] == 5
    rows = run.rows
    assert status_here(logs, "--verify")[0][2] == sync_here(logs, "--verify") == 0
    assert run.rows == rows


@pytest.mark.parametrize("has_registry", [True, False])
def test_a_format_4_folder_keeps_its_run_and_its_trainer(has_registry, logs, server):
    restore(4, "restarted", logs, server)
    before = points(server.run.rows)
    for path in () if has_registry else logs.glob("tbshim*.json"):
        path.unlink()
    config = WandBConfig(project="old", name="resumed", rename={"loss": "train/loss"})
    with SummaryWriter(logs, config=config) as writer:
        writer.add_scalar("loss", 1.0, 20)
    assert points(server.run.rows) == [*before, ("train/loss", 20, 1.0)]
    assert server.run.fields["displayName"] == "resumed"


@pytest.mark.parametrize("case", ["evaluator", "rebuilt"])
def test_a_hole_among_rows_without_sources_is_found_by_the_ledger(case, logs, server):
    restore(3, case, logs, server)
    expected = sorted(points(server.run.rows))
    assert expected == sorted(
        WRITTEN + [("eval", 5, 0.5), ("eval", 10, 0.5)] * (case == "evaluator")
    )
    assert status_here(logs) == [("finished", len(expected), 0)]
    assert (sync_here(logs), server.operations["UpsertBucket"]) == (0, 0)
    with SummaryWriter(logs) as writer:
        writer.add_scalar("more", 1.0, 20)
    del server.run.streams["wandb-history.jsonl"][14:17]
    assert status_here(logs, "--verify")[0][2] == 6
    assert sync_here(logs, "--verify") == 0
    assert sorted(points(server.run.rows)) == sorted([*expected, ("more", 20, 1.0)])


def test_a_format_1_run_gains_the_series_that_it_skipped(logs, server):
    restore(1, "online-killed", logs, server)
    assert sync_here(logs, "--megatron-axes") == 0
    stored = [p for p in points(server.run.rows, "samples") if p[0] == "loss vs samples"]
    assert stored == [("loss vs samples", 8 * step, step / 4) for step in range(20)]
    assert sorted(p for p in points(server.run.rows) if "samples" not in p[0]) == WRITTEN


@pytest.mark.parametrize("mode", ["online", "disabled"])
@pytest.mark.parametrize("file", ["tbshim.json", "tbshim-0123abcd.journal"])
def test_a_newer_format_is_refused_and_left_untouched(file, mode, logs, server, sync, warned):
    logs.mkdir()
    (logs / file).write_text(content := '{"version": 6, "runs": "of another shape"}\n')
    with SummaryWriter(logs, config=WandBConfig(mode=mode)) as writer:
        writer.add_scalar("loss", 0.5, 1)
    refusal = f"{logs / file} has format version 6, and this tbshim knows up to 5; upgrade tbshim"
    assert warned(refusal)
    assert sync(logs).ends(1).warned(refusal)
    assert scalars(logs) == [("loss", 1, 0.5)]
    others = {p.name: p.read_text() for p in logs.iterdir() if "tfevents" not in p.name}
    assert (others, server.runs) == ({file: content}, {})


def test_the_journal_is_written_by_default_and_is_no_event_file(logs):
    config = WandBConfig(mode="disabled", project="p", config={"hf_token": "hf_madeUpForJournal"})
    with SummaryWriter(logs, flush_secs=10**6, config=config) as writer:
        writer.add_scalar("tokens", 2**24 + 1, 1)
        writer.add_text("later", "sent with hf_madeUpForJournal", 1)
        writer.flush()
        (journal,) = logs.glob("*.journal")
        text = journal.read_text()
    assert all(part in text for part in ('"project":"p"', '"remainders"', "sent with [redacted]"))
    assert "hf_madeUpForJournal" not in text
    assert not io_wrapper.IsTensorFlowEventsFile(str(journal))

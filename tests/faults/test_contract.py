"""W&B in memory, which the unit tests use, behaves as the real SDK does with the stand-in."""

import dataclasses
from unittest import mock

import pytest
import wandb
from in_memory import MemoryWandb

from tbshim import WandBConfig
from tbshim._base.reporter import SilentReporter
from tbshim._rows.grouping import Row
from tbshim._rows.source_ranges import RowSources, SourceRange
from tbshim._runs.protocols import (
    PAGE_ROWS,
    ContentRefused,
    RunDeleted,
    RunPath,
    RunRequest,
    StartRefused,
)
from tbshim._wandb import sdk
from tbshim._wandb.client import WandbClient
from tbshim._wandb.options import options_for

RUN = RunPath("team", "p", "a")
FOR_EVER = 10**6


class InMemory:
    def __init__(self):
        self.server = MemoryWandb()
        self.server.lag = 0

    def client(self, mode="online"):
        self.server.mode = mode
        return self.server.client()

    def joined(self):
        client = self.server.init(RUN.run_id)
        return client, client.script_log, client.script_finish

    def refuse(self, name):
        self.server.refuses = lambda row: name in row

    def steps(self):
        return [row["_step"] for row in self.server.run.rows]


class Real:
    def __init__(self, server):
        self.server = server
        server.lag = 0

    def client(self, mode="online", **arguments):
        options = options_for(WandBConfig(mode=mode), SilentReporter())
        if self.server.deleted:  # wandb retries a 409 until its time is up
            options["init_timeout"] = 2
        return WandbClient(options, SilentReporter(), **arguments)

    def joined(self):
        run = wandb.init(id=RUN.run_id, project=RUN.project, resume="allow")
        with mock.patch.object(sdk, "attach", lambda handle: run):  # only another process can
            return self.client(handle=sdk.handle_of(run, is_script_run=True)), run.log, run.finish

    def refuse(self, name):
        self.server.refused_text = name

    def steps(self):
        return [row["_step"] for row in self.server.run.rows]


@pytest.fixture(params=["in memory", "real"])
def world(request):
    return Real(request.getfixturevalue("server")) if request.param == "real" else InMemory()


@pytest.fixture
def start(tmp_path):
    names = RUN.run_id, RUN.project, RUN.entity
    return RunRequest(*names, {}, None, {}, "allow", {}, False, tmp_path, None, {}, False, None)


def rows(steps, name="loss"):
    return [
        Row(s, 1.0, {name: s / 4}, RowSources([SourceRange("s", s, s + 1, 1)]), number=s)
        for s in steps
    ]


def job(world, start, steps):
    client = world.client()
    connection = client.connect(start)
    connection.log(rows(steps))
    client.finish(0, was_preempted=False)
    assert client.has_ended_complete()
    return connection.info


def test_both_show_rows_late_by_default(server):
    assert MemoryWandb().lag > 0 < server.lag


def test_a_row_comes_back_with_its_source_ranges_and_only_after_the_lag(world, start):
    server = world.client().server()
    assert server.count_rows(RUN) is None
    world.server.lag = FOR_EVER
    assert not job(world, start, [10, 20]).is_resumed
    assert (world.steps(), server.count_rows(RUN), server.read_page(RUN, 0, 99)) == (
        [10, 20],
        0,
        [],
    )
    world.server.lag = 0
    (row,) = server.read_page(RUN, 11, 21)
    assert row.items() >= {"_step": 20, "global_step": 20, "loss": 5, "_tbshim": "s:20-21"}.items()
    assert (server.count_rows(RUN), server.read_page(RUN, 11, 20)) == (2, [])


@pytest.mark.parametrize("lag", [0, FOR_EVER])
def test_a_resume_uploads_at_the_count_that_it_sees(lag, world, start):
    job(world, start, range(0, 100, 10))
    world.server.lag = lag
    info = job(world, start, [100])
    assert (info.is_resumed, info.next_step) == (True, 0 if lag else 61)
    assert world.steps() == ([100] if lag else list(range(0, 101, 10)))
    assert len(world.server.run.received) == 11


def test_a_range_with_too_many_rows_is_sampled(world, start):
    job(world, start, range(PAGE_ROWS + 1))
    server = world.client().server()
    assert len(server.read_page(RUN, 0, PAGE_ROWS)) == PAGE_ROWS
    assert len(server.read_page(RUN, 0, PAGE_ROWS + 1)) == PAGE_ROWS // 2 + 1


def test_a_refused_upload_loses_all_its_rows(world, start):
    world.refuse("poison")
    client = world.client()
    client.connect(start).log(rows([1], "poison") + rows([2]))
    with pytest.raises(ContentRefused):
        client.flush(0)
    assert (world.steps(), client.is_open, client.has_ended_complete()) == ([], False, False)


def test_a_rewind_cuts_by_step_unless_it_is_refused(world, start):
    job(world, start, range(5))
    rewind = dataclasses.replace(start, start_point={"resume_from": "a?_step=2"})
    world.server.can_rewind = False
    with pytest.raises(StartRefused):
        world.client().connect(rewind)
    world.server.can_rewind = True
    assert job(world, rewind, [7]).next_step == 3
    assert world.steps() == [0, 1, 2, 7]


def test_a_deleted_run_is_not_counted_and_cannot_be_started(world, start):
    job(world, start, [1])
    world.server.deleted.add(RUN.run_id)
    assert world.client().server().count_rows(RUN) is None
    with pytest.raises(RunDeleted):
        world.client().connect(start)


def test_an_offline_run_does_not_reach_the_server(world, start):
    client = world.client("offline")
    connection = client.connect(start)
    connection.log(rows([1]))
    client.finish(0, was_preempted=False)
    assert (client.mode(), connection.info.is_offline, connection.info.url) == (
        "offline",
        True,
        None,
    )
    assert not world.server.runs


def test_the_scripts_run_is_joined_and_left_open(world, start):
    client, script_log, script_finish = world.joined()
    script_log({"theirs": 1})
    assert (client.is_joined, client.is_open, client.lowest_free_step()) == (True, True, 1)
    connection = client.connect(start)
    assert (connection.info.is_resumed, connection.info.next_step) == (False, 1)
    start_id = connection.info.start_id
    connection.log(rows([5]))
    client.disconnect(1), client.finish(0, was_preempted=False)
    assert start_id and client.connect(start).info.start_id == start_id
    assert not client.has_ended_complete()
    script_finish(), client.mark_finished_by_script()
    assert (world.steps(), client.has_ended_complete()) == ([0, 5], True)

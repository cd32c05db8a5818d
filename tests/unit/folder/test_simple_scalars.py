"""Reading scalars in bulk gives what protobuf gives, or leaves the events to protobuf."""

import itertools
import math
import random
import struct

import pytest
from jobs import Job, losses, scalar_event, sync, write_plain_file
from tensorboard.compat.proto.event_pb2 import Event

from tbshim._base.records import CallKind, Calls
from tbshim._folder.event_encoding import (
    StoredScalars,
    read_in_bulk,
    read_simple_scalars,
    serialised_events,
)
from tbshim._folder.event_files import frame, read_events

# A length of 21, and some values, hold the byte that also marks the value's field.
TAGS = ["a", "x" * 21, "y" * 14, "é/損失 vs samples", "line\nbreak", "z" * 125, "z" * 200]
TAGS += ["a\x15b", "a\0"]
VALUES = [0.0, -0.0, math.inf, math.nan, 1e-40, struct.unpack("<f", b"\x15" * 4)[0], 0.1]
STEPS = [0, 1, 21, 127, 128, -1, 2**63 - 1, -(2**63)]


@pytest.fixture
def read(tmp_path):
    numbers = itertools.count()

    def from_file(content, count):
        path = tmp_path / f"events{next(numbers)}"
        path.write_bytes(b"before" + content + b"after" * 4000)  # a file's end is left alone
        return read_simple_scalars(path, 6, 6 + len(content), count)

    return from_file


def framed(events):
    return b"".join(frame(event.SerializeToString()) for event in events)


def test_the_columns_are_those_that_protobuf_reads(read):
    rng = random.Random(0)
    events = [
        scalar_event(rng.choice(TAGS), rng.choice(VALUES), rng.choice(STEPS), rng.random() * 2e9)
        for _ in range(1000)
    ]
    scalars = read(framed(events), len(events))
    items = [event.summary.value[0] for event in events]
    assert scalars.tags == [item.tag for item in items]
    assert list(map(repr, scalars.values)) == [repr(item.simple_value) for item in items]
    assert scalars.steps == [event.step for event in events]
    assert scalars.walltimes == [event.wall_time for event in events]


def test_any_damaged_or_missing_byte_is_noticed(read):
    content = framed(scalar_event("loss", 0.5, step) for step in (1, 2))
    assert read(content, 2)
    assert read(content, 3) is None
    for index, byte in enumerate(content):
        assert read(content[:index] + bytes([byte ^ 1]) + content[index + 1 :], 2) is None
        assert read(content[:index], 2) is None


def test_events_with_anything_more_are_left_alone(read):
    two_values, with_metadata, with_more = (scalar_event(t, 1, 1) for t in "aaa")
    two_values.summary.value.add(tag="b", simple_value=2)
    with_metadata.summary.value[0].metadata.display_name = "A"
    with_more.summary.value.add()
    in_tag = scalar_event("a", 1, 1)
    in_tag.summary.value[0].ClearField("simple_value")
    in_tag.summary.value[0].tag = "a\x15abcd"  # its end looks like a value
    for event in (two_values, with_metadata, with_more, in_tag):
        assert read(framed([event]), 1) is None


def test_another_event_between_scalars_is_not_skipped(read):
    events = [scalar_event("a", 1, 1), Event(wall_time=1, graph_def=b"g"), scalar_event("a", 1, 2)]
    assert read(framed(events), 2) is read(framed(events), 3) is None


@pytest.mark.parametrize("damage", [None, "length", "value", "cut"])
def test_reading_in_bulk_gives_what_reading_one_by_one_does(tmp_path, damage):
    rng = random.Random(0)
    records = [framed([scalar_event(rng.choice(TAGS), 0.5, step)]) for step in range(4000)]
    for index in rng.sample(range(3000), 60):  # other events, which hold what looks like records
        records[index] = framed([Event(wall_time=1, graph_def=b"".join(records[-20:]))])
    content = bytearray(b"".join(records))
    start = sum(map(len, records[:3300]))
    if damage == "cut":
        del content[start + 20 :]
    elif damage:
        content[start + {"length": 0, "value": len(records[3300]) - 5}[damage]] ^= 1
    (path := tmp_path / "events").write_bytes(content)

    def read_with(reader):
        points, problems = [], []
        for item in reader(path, 0, len(content), problems.append):
            if isinstance(item, StoredScalars):
                in_bulk.append(len(item.ends))
                points += zip(item.ends, *item.scalars, strict=True)
            elif item.event and item.event.HasField("summary"):
                event, value = item.event, item.event.summary.value[0]
                points += [(item.end, value.tag, value.simple_value, event.step, event.wall_time)]
            else:
                points.append(item.end)
        return points, problems

    in_bulk = []
    points, problems = read_with(read_in_bulk)
    assert (points, problems) == read_with(read_events)
    assert len(problems) == (damage in ("length", "value"))
    assert sum(in_bulk) > 2000


def test_a_long_file_of_another_writer_is_synced_in_whole_rows(logs, wandb):
    steps = range(1500)
    write_plain_file(logs, [scalar_event(tag, step / 4, step) for step in steps for tag in "abc"])
    sync(logs, wandb)
    assert sorted(wandb.run.points()) == [point for tag in "abc" for point in losses(steps, tag)]
    assert len(wandb.run.rows) == len(steps)


def test_a_tag_that_is_left_alone_still_arrives(logs, wandb):
    job = Job(logs).train([1])
    job.scalar("z" * 300, 0.5, 2)
    job.close()
    sync(logs, wandb)
    assert wandb.run.points() == losses([1]) + losses([2], "z" * 300)


def test_scalars_are_written_as_protobuf_writes_them():
    tags, steps = ["", "loss", "é" * 100], [0, 1, 300, -1, 2**63 - 1]
    values = [0.0, -0.0, 0.1, 2**62 + 1, 1e39, -1e300, 1e-50, math.nan]
    for tag, value, step, walltime in itertools.product(tags, values, steps, (1.5, 0.0)):
        event = Event(wall_time=walltime, step=step)
        event.summary.value.add(tag=tag, simple_value=float(value))
        calls = Calls(CallKind.SCALAR, "", [tag], [value], [step], [walltime])
        assert serialised_events(calls) == [event.SerializeToString()], calls

"""The rule for rows, without wandb."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tbshim._rows.grouping import RowGrouper, number_rows
from tbshim._rows.source_ranges import Ranges

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
point = st.tuples(st.sampled_from("abcd"), st.integers(0, 3), st.integers(-2, 25))
breaks = st.sampled_from(["flush_all", "pause"])
off_axis = st.tuples(st.sampled_from("XY"), st.integers(0, 3), st.integers(0, 5))


def rows_of(calls):
    rows, taken = RowGrouper(), []
    for call in calls:
        if call == "flush_all":
            rows.close_all()
        elif call == "pause":
            taken += rows.pop_complete()
        elif call[0].isupper():
            rows.join({call[0]: call[1], "x": call[2]}, 0.0).sources.ranges.append(call)
        else:
            rows.add(call[0], call[1], call[2], 0.0).sources.ranges.append(call)
    rows.close_all()
    number_rows(taken := taken + rows.pop_complete(), 0)
    return taken


def layout(calls):
    return [(row.number, row.step, row.values) for row in rows_of(calls)]


@seeded
@given(st.lists(point | breaks, max_size=80))
def test_every_distinct_point_is_in_a_row_of_its_step_and_numbers_only_rise(calls):
    rows = rows_of(calls)
    held = {(tag, value, row.step) for row in rows for tag, value in row.values.items()}
    assert held == set(calls) - {"flush_all", "pause"}
    numbers = [row.number for row in rows]
    assert numbers == sorted(set(numbers))
    assert all(row.number >= max(row.step, 0) for row in rows)


@seeded
@given(st.lists(point | off_axis))
def test_a_point_on_a_named_axis_is_beside_its_own_x(calls):
    rows = rows_of(calls)
    held = {
        (tag, value, row.values["x"] if tag.isupper() else row.step)
        for row in rows
        for tag, value in row.values.items()
        if tag != "x"
    }
    assert held == set(calls)
    assert sum(len(row.sources.ranges) for row in rows) == len(calls)


def test_a_row_waits_until_one_of_its_tags_moves_on():
    rows = RowGrouper()
    rows.add("loss", 1, 1, 0.0)
    rows.add("early", 1, 2, 0.0)
    assert rows.pop_complete() == []
    rows.add("loss", 2, 2, 0.0)
    assert [row.values for row in rows.pop_complete()] == [{"loss": 1}]


def test_a_changed_repeat_starts_a_second_row_and_an_identical_one_is_dropped():
    assert layout([("a", 1, 5), ("a", 1, 5), ("a", 2, 5)]) == [(5, 5, {"a": 1}), (6, 5, {"a": 2})]
    assert len(layout([("a", math.nan, 5), ("a", math.nan, 5)])) == 1


def test_a_late_row_does_not_take_the_number_of_a_punctual_one():
    calls = [("a", 1, 1), ("a", 2, 2), "pause", ("test", 9, 0)]
    assert layout(calls) == [(1, 1, {"a": 1}), (2, 2, {"a": 2}), (3, 0, {"test": 9})]


def test_rows_of_tags_that_never_repeat_do_not_pile_up():
    rows = RowGrouper()
    for step in range(100):
        rows.add(f"tag{step}", 1, step, 0.0)
    assert len(rows.pop_complete()) >= 80


@seeded
@given(st.lists(point | off_axis | breaks, max_size=80))
def test_the_last_row_of_each_name_holds_its_last_value(calls):
    last = {name: value for row in rows_of(calls) for name, value in row.values.items()}
    last.pop("x", None)
    assert last == {call[0]: call[1] for call in calls if isinstance(call, tuple)}


@pytest.mark.parametrize("pause_at", [0, 150, 200, 2100])
def test_tags_logged_one_after_another_share_rows(pause_at):
    calls = [(f"tag{tag}", 1, step) for tag in range(20) for step in range(200)]
    calls.insert(pause_at, "pause")
    assert len(rows_of(calls)) <= (400 if pause_at else 200)


@seeded
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 6))), st.integers(0, 40))
def test_the_gaps_of_a_file_are_exactly_its_uncovered_bytes(parts, size):
    coverage, covered = Ranges(), set()
    for start, length in parts:
        coverage.add(start, start + length)
        covered.update(range(start, start + length))
    gaps = [byte for gap in coverage.gaps(size // 3, size) for byte in gap]
    assert gaps == sorted(set(range(size // 3, size)) - covered)
    assert {byte for byte in range(40) if byte in coverage} == covered

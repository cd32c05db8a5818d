"""The rule for rows, without wandb."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from tbshim._replica.ledger import Coverage
from tbshim._replica.rows import Rows, number_rows

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
point = st.tuples(st.sampled_from("abcd"), st.integers(0, 3), st.integers(-2, 25))


def rows_of(calls):
    rows = Rows()
    for call in calls:
        if call == "flush_all":
            rows.send_all()
        elif call[0].isupper():
            rows.ride({call[0]: call[1], "x": call[2]}, 0.0).points += 1
        else:
            rows.add({call[0]: call[1]}, call[2], 0.0).points += 1
    rows.send_all()
    number_rows(rows.ready, 0)
    return rows.ready


def layout(calls):
    return [(row.number, row.step, row.values) for row in rows_of(calls)]


@seeded
@given(st.lists(point | st.just("flush_all"), max_size=80))
def test_every_distinct_point_is_in_a_row_of_its_step_and_numbers_only_rise(calls):
    rows = rows_of(calls)
    held = {(tag, value, row.step) for row in rows for tag, value in row.values.items()}
    assert held == set(calls) - {"flush_all"}
    numbers = [row.number for row in rows]
    assert numbers == sorted(set(numbers))
    assert all(row.number >= max(row.step, 0) for row in rows)


@seeded
@given(st.lists(point | st.tuples(st.sampled_from("XY"), st.integers(0, 3), st.integers(0, 5))))
def test_a_point_on_a_named_axis_is_beside_its_own_x(calls):
    rows = rows_of(calls)
    held = {
        (tag, value, row.values["x"] if tag.isupper() else row.step)
        for row in rows
        for tag, value in row.values.items()
        if tag != "x"
    }
    assert held == set(calls)
    assert sum(row.points for row in rows) == len(calls)


def test_a_row_waits_until_one_of_its_tags_moves_on():
    rows = Rows()
    rows.add({"loss": 1}, 1, 0.0)
    rows.add({"early": 1}, 2, 0.0)
    assert rows.ready == []
    rows.add({"loss": 2}, 2, 0.0)
    assert [row.values for row in rows.ready] == [{"loss": 1}]


def test_a_changed_repeat_starts_a_second_row_and_an_identical_one_is_dropped():
    assert layout([("a", 1, 5), ("a", 1, 5), ("a", 2, 5)]) == [(5, 5, {"a": 1}), (6, 5, {"a": 2})]
    assert len(layout([("a", math.nan, 5), ("a", math.nan, 5)])) == 1


def test_a_late_row_does_not_take_the_number_of_a_punctual_one():
    calls = [("a", 1, 1), ("a", 2, 2), ("test", 9, 0)]
    assert layout(calls) == [(1, 1, {"a": 1}), (2, 2, {"a": 2}), (3, 0, {"test": 9})]


def test_rows_of_tags_that_never_repeat_do_not_pile_up():
    rows = Rows()
    for step in range(100):
        rows.add({f"tag{step}": 1}, step, 0.0)
    assert len(rows.ready) >= 80


def test_an_idle_row_is_sent_and_a_busy_one_is_not():
    rows = Rows()
    rows.add({"a": 1}, 1, 0.0)
    rows.send_if_idle(0)
    assert rows.ready == []
    rows.send_if_idle(0)
    assert len(rows.ready) == 1


@seeded
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 6))), st.integers(0, 40))
def test_the_gaps_of_a_file_are_exactly_its_uncovered_bytes(spans, size):
    coverage, covered = Coverage(), set()
    for start, length in spans:
        coverage.add(start, start + length)
        covered.update(range(start, start + length))
    gaps = [byte for gap in coverage.gaps(0, size) for byte in range(*gap)]
    assert gaps == sorted(set(range(size)) - covered)

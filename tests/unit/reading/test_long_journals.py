"""A long journal is read in blocks of lines, and its index is cached within the process."""

import pytest
from jobs import Job

import tbshim
from tbshim._folder.log_folder import LogFolder
from tbshim._reading.journal_stream import JournalStream

STEPS = 200
TAGS = ["loss", *(f"metric/{number}" for number in range(19))]


@pytest.fixture
def journal(logs):
    """Return a journal with one line for each step. Only even steps need more than float32."""
    job = Job(logs)
    for step in range(STEPS):
        job.scalars([(tag, value_at(step), step) for tag in TAGS])
        job.flush()
    job.close()
    (path,) = logs.glob("*.journal")
    return path


def value_at(step):
    return step + (0.5 if step % 2 else 0.1)


def points(logs):
    table = tbshim.read_scalars(logs)
    return list(zip(table.tag, table.step, table.value, strict=True))


def corrupt(journal, steps):
    lines = journal.read_bytes().splitlines(keepends=True)
    of_events = [index for index, line in enumerate(lines) if line.startswith(b'["events"')]
    for step in steps:
        lines[of_events[step]] = b"!" + lines[of_events[step]][1:]
    journal.write_bytes(b"".join(lines))


@pytest.mark.parametrize("corrupt_steps", [[], [11, 15], range(1, STEPS - 1, 2)])
def test_each_line_keeps_its_exact_values_and_a_corrupt_line_its_points(
    corrupt_steps, journal, logs
):
    corrupt(journal, corrupt_steps)
    assert points(logs) == [(tag, step, value_at(step)) for step in range(STEPS) for tag in TAGS]


def test_each_reader_gets_its_own_index_and_hears_of_damage(journal, logs):
    def poll():
        problems = []
        stream = JournalStream(LogFolder(logs), journal.stem.partition("-")[2], problems.append)
        stream.poll()
        return stream, len(problems)

    first, problems = poll()
    first.spec.series.clear()
    assert (set(poll()[0].spec.series), problems) == (set(TAGS), 0)
    corrupt(journal, [11])
    assert [poll()[1], poll()[1]] == [1, 1]

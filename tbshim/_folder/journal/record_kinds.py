"""The kinds of record that a journal has. docs/formats.md says how each is stored.

A new kind is a subclass with a `topic` of its own. A reader checks each line against its class,
so an odd record costs only itself.
"""

import json
from typing import Any, ClassVar, TypedDict

import msgspec

from tbshim._folder.journal.series import NotFiniteRun, SeriesStart
from tbshim._folder.journal.stream_settings import StreamSettings

_KINDS: dict[str, type["JournalRecord"]] = {}  # by topic


class JournalRecord(
    msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False
):
    """Something that an event file cannot hold. A kind without a `topic` is never stored."""

    topic: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        if "topic" in vars(cls):
            _KINDS[cls.topic] = cls

    @property
    def positions(self) -> int:
        """How many it takes in its stream."""
        return 1

    def to_data(self) -> Any:
        """Return the record as dicts and lists."""
        return msgspec.to_builtins(self, enc_hook=_as_json_has_it)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "JournalRecord":
        """The reverse of `to_data`. Raises ValueError if the data has another shape."""
        return msgspec.convert(data, cls)


def record_of(topic: str, data: dict[str, Any]) -> JournalRecord:
    """Return a stored record. Raises ValueError unless it has the shape of its topic."""
    return _KINDS[topic].from_data(data) if topic in _KINDS else Unknown()


def _as_json_has_it(value: Any) -> Any:
    """For a subclass of a plain type, such as NumPy's float64."""
    return json.loads(json.dumps(value))


class Unknown(JournalRecord, frozen=True):
    """Stands for a record of a topic that this release does not have. It is passed over."""


# What holds for the whole run. `RunSpec` adds these up.


class SpecRecord(JournalRecord, frozen=True):
    """It takes no position."""

    @property
    def positions(self) -> int:
        return 0


class SpecValues(SpecRecord, frozen=True):
    """It is stored as its bare `values`."""

    values: dict[str, Any]

    def to_data(self) -> Any:
        return super().to_data()["values"]

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> JournalRecord:
        return super().from_data({"values": data})


class Settings(SpecValues, frozen=True):
    """Some of the fields of `StreamSettings`."""

    topic = "settings"

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> JournalRecord:
        msgspec.convert(data, StreamSettings)
        return cls(data)


class Config(SpecValues, frozen=True):
    """Values for the run's config."""

    topic = "config"


class ProgramsConfig(Config, frozen=True):
    """The same, which the program has given to wandb itself."""

    topic = "programs_config"


class Arguments(SpecValues, frozen=True):
    """The same, which were logged as text."""

    topic = "arguments"


class Hparams(SpecValues, frozen=True):
    """The same, from `add_hparams`."""

    topic = "hparams"


class Trials(SpecValues, frozen=True):
    """By sub-folder: the values and the metrics of a call of `add_hparams`."""

    topic = "trials"
    values: dict[str, dict[str, Any]]


class Definition(TypedDict, total=False):
    """The arguments of a call of wandb's `define_metric`."""

    step_metric: str | None
    step_sync: bool | None
    hidden: bool | None
    summary: str | None


class Definitions(SpecValues, frozen=True):
    """The program's calls of `define_metric`, by name."""

    topic = "define"
    values: dict[str, Definition]


class SeriesStarts(SpecValues, frozen=True):
    """By tag on the step axis."""

    topic = "series"
    values: dict[str, SeriesStart]

    def to_data(self) -> Any:
        """As tuples, since thousands of lists would set off full garbage collections."""
        return {tag: (start.first, start.second) for tag, start in self.values.items()}


class NotFinite(SpecValues, frozen=True):
    """By tag. None says that a series has recovered."""

    topic = "not_finite"
    values: dict[str, NotFiniteRun | None]


class LiveJournals(SpecValues, frozen=True):
    """By stream: the sizes of the journals that were being written when this one began.

    The spec leaves it out, since only a rebuild needs it.
    """

    topic = "live"
    values: dict[str, int]


class End(SpecRecord, frozen=True, forbid_unknown_fields=False):
    """The writer has ended its stream."""

    topic = "end"
    exit_code: int
    time: float
    awaits_exit: bool = False  # the process's true status may differ


# Where the stream's events are.


class EventFile(JournalRecord, frozen=True):
    """Gives an event file a number."""

    topic = "file"
    file: int
    name: str
    is_given_up: bool = False  # it gets no more bytes

    @property
    def positions(self) -> int:
        return 0


class Events(JournalRecord, frozen=True):
    """The bytes `start` up to `end` of an event file."""

    topic = "events"
    file: int
    start: int
    end: int
    count: int  # 0 if they are for TensorBoard alone
    step: int | None = None  # the main series' latest; None if alerts go by none of these points
    subfolder: str = ""  # where they were meant to go, if that cannot be written
    remainders: str = ""  # for these three, see `exact_values.Packed`
    integers: str = ""
    exact: str = ""
    # What W&B gets in the place of a value: by the event's index and the tag. None is nothing.
    instead: list[tuple[int, str, Any]] = []

    @property
    def positions(self) -> int:
        return self.count


# Calls that are for W&B alone.


class LogCall(JournalRecord, frozen=True):
    """The arguments of the program's `wandb.log`. The recorder makes a `Log` of it."""

    values: dict[str, Any]
    step: int | None = None
    commit: bool | None = None
    lacks: list[str] = []  # see `Log`
    media: dict[str, str] = {}
    replaces: bool = False


class Log(JournalRecord, frozen=True):
    """Values that the program has given to `wandb.log`."""

    topic = "log"
    step: int
    joins: bool  # the call had no step, so they join the row of this one if they can
    holds: bool  # it had a step and did not commit, so its row waits for the next step
    values: dict[str, Any]
    walltime: float
    lacks: list[str] = []  # the names of the values that could not be made into JSON
    media: dict[str, str] = {}  # by name: the id of the run that has the files of that value
    replaces: bool = False  # the call named its step, so they replace what has not been committed
    is_watched: bool = True  # alerts go by one of its values
    main_step: int | None = None  # the main series' latest, if that is not `step`


class SummaryChange(JournalRecord, frozen=True):
    """Values that are written to the run's summary, or removed from it."""

    topic = "summary"
    values: dict[str, Any]
    removed: list[str] = []
    by_program: bool = False  # to `run.summary` itself
    of_trial: bool = False  # by `add_hparams`
    lacks: list[str] = []  # as for `Log`


class AlertCall(JournalRecord, frozen=True):
    """An alert of the program's."""

    topic = "alert"
    title: str
    text: str
    level: str


class Output(JournalRecord, frozen=True):
    """Lines for the run's Logs tab."""

    topic = "output"
    text: str


class Traceback(Output, frozen=True):
    """The traceback of the exception that the process has died of."""

    topic = "traceback"


class Table(JournalRecord, frozen=True):
    """An embedding."""

    topic = "table"
    tag: str
    step: int
    walltime: float
    header: list[str]
    labels: list[list[str]] | None
    cells: list[Any]


class Send(JournalRecord, frozen=True):
    """The open rows are to be sent, as after `flush_all()`."""

    topic = "send"
    is_last: bool = False  # the stream has no more points


class Closed(JournalRecord, frozen=True):
    """The writer is closed, and its stream goes on."""

    topic = "closed"


class WriterEnds(JournalRecord, frozen=True):
    """A reader puts this where a writer's batches end."""

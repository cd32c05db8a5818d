"""The kinds of journal record, and the run settings that they add up to. See docs/formats.md.

A new kind is a subclass of `JournalRecord` with a `topic` of its own. A reader checks each line
against its class, so an invalid record costs only itself. A call that the recorder converts has no
topic, and a `SpecRecord` also needs a field in `RunSpec`.
"""

import copy
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, TypedDict

import msgspec

from tbshim._folder.series import NonFiniteStreak, SeriesStart

_KINDS: dict[str, type["JournalRecord"]] = {}  # by topic


class StreamSettings(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The sum of a journal's `Settings` records. Each has some fields, and a later record wins."""

    # Which run the user has asked for, as wandb names it.
    project: str | None = None
    entity: str | None = None
    run_id: str | None = None
    resume: str | bool | None = None
    resume_from: str | None = None
    fork_from: str | None = None
    mode: str | None = None
    slot: str | None = None  # the run key, with `rank="all"`
    role: str | None = None

    # How the run is to be labelled.
    name: str | None = None
    default_name: str | None = None  # after the folder
    group: str | None = None
    tags: list[str] | None = None
    notes: str | None = None
    job_type: str | None = None

    # Which points W&B gets, and under which names.
    axes: dict[str, str] = {}
    exclude: list[str] = []
    rename: dict[str, str] = {}
    prefix: str = ""  # of a second writer in the script's run
    every: Annotated[int, msgspec.Meta(ge=1)] = 1

    # Alerts.
    is_without_alerts: bool = False
    max_idle: float | None = None
    is_interactive: bool = False

    # Who is writing, and where.
    folder: str | None = None
    origin: str = ""  # the host and pid, as event files name them
    process: str | None = None
    job: str | None = None  # the same for writers that a process has open on the folder together
    launch: str | None = None  # the same for the ranks of one launch
    rank: int = 0
    scheduler_job: str | None = None  # Slurm's or torchrun's id, which a restart keeps
    is_restart: bool = False  # according to Slurm or torchrun
    slurm: dict[str, Any] | None = None
    command: list[str] = []  # `sys.argv`, redacted
    host: str | None = None
    git_commit: str | None = None
    withheld: list[str] = []  # what wandb's settings keep from W&B; see `withheld()`
    error: str | None = None  # the last line of the exception that ended the process

    # What the folder held when the stream began. This orders streams without a clock.
    format: int = 4  # 4 also stands for the earlier formats
    time: float = 0
    has_company: bool = False  # another writer may have been live
    earlier: int = 0  # the number of journals
    part: int = 0  # how often this journal was started again because its folder was gone
    last_other_file: str | None = None  # the latest event file that is not tbshim's, or ""

    # How far the job has got.
    has_run: bool = False  # it has made a call for W&B
    has_second_step: bool = False
    main_series: str | None = None
    first_curve_at: float = 0  # when it first had a main series
    main_went_back_to: int | None = None  # see `SeriesTracker`
    asked_before_any_step: str | None = None  # how it asked for a run: `writer.run` or `wandb.init`
    repeated_texts: list[str] = []  # tags that counted as arguments, and then came again

    # For a stream in a run that the script has started.
    home: str | None = None  # the path to the folder that keeps the run
    is_held_back: bool = False  # its labels and config wait until it proves to be the trainer
    is_id_made_up: bool = False  # by wandb, for a disabled run
    logged_before: list[str] = []  # to a disabled run, before the writer joined it

    stands_in_for: str | None = None  # the log folder, for a stream that is kept elsewhere
    others: dict[str, Any] = {}  # the fields that only other formats have

    @property
    def is_in_script_run(self) -> bool:
        return self.home is not None

    def updated(self, data: Mapping[str, Any]) -> "StreamSettings":
        """Return a copy with a record's fields. Raises ValueError if a field has the wrong type."""
        others = {name: data[name] for name in data.keys() - set(self.__struct_fields__)}
        fields = {**msgspec.structs.asdict(self), **data, "others": self.others | others}
        return msgspec.convert(fields, StreamSettings)

    def select(self, names: Iterable[str]) -> dict[str, Any]:
        """Return the named fields that have a value."""
        return {name: value for name in names if (value := getattr(self, name))}


class JournalRecord(
    msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False
):
    """Something that an event file cannot hold. A kind without a `topic` is never stored."""

    topic: ClassVar[str] = ""
    positions: ClassVar[int] = 1  # how many the record takes in its stream

    def __init_subclass__(cls) -> None:
        if "topic" in vars(cls):
            _KINDS[cls.topic] = cls


class SpecRecord(JournalRecord, frozen=True):
    """A record about the whole run. `RunSpec` adds these up."""

    positions = 0


class SpecValues(SpecRecord, frozen=True):
    """A record about the whole run that is stored as only its `values`."""

    values: dict[str, Any]


class Settings(SpecValues, frozen=True):
    """Some of the fields of `StreamSettings`."""

    topic = "settings"


class Config(SpecValues, frozen=True):
    """Values for the run's config."""

    topic = "config"


class ScriptConfig(Config, frozen=True):
    """Config values that the script has given to wandb itself."""

    topic = "programs_config"


class Arguments(SpecValues, frozen=True):
    """Config values that were logged as text."""

    topic = "arguments"


class Hparams(SpecValues, frozen=True):
    """Config values from `add_hparams`."""

    topic = "hparams"


class Trials(SpecValues, frozen=True):
    """The values and metrics of calls of `add_hparams`, by sub-folder."""

    topic = "trials"
    values: dict[str, dict[str, Any]]


class Definition(TypedDict, total=False):
    """The arguments of a call of wandb's `define_metric`."""

    step_metric: str | None
    step_sync: bool | None
    hidden: bool | None
    summary: str | None


class Definitions(SpecValues, frozen=True):
    """The script's calls of `define_metric`, by name."""

    topic = "define"
    values: dict[str, Definition]


class SeriesStarts(SpecValues, frozen=True):
    """The first steps of series on the step axis, by tag."""

    topic = "series"
    values: dict[str, SeriesStart]


class NotFinite(SpecValues, frozen=True):
    """The streaks of points that are not finite, by tag. None means that a series recovered."""

    topic = "not_finite"
    values: dict[str, NonFiniteStreak | None]


class LiveJournals(SpecValues, frozen=True):
    """The sizes of the journals that were live when this one began, by stream. For a rebuild."""

    topic = "live"
    values: dict[str, int]


class End(SpecRecord, frozen=True, forbid_unknown_fields=False):
    """The writer has ended its stream."""

    topic = "end"
    exit_code: int
    time: float
    awaits_exit: bool = False  # the process's true exit status may differ


class EventFile(JournalRecord, frozen=True):
    """Gives an event file the number by which `Events` records refer to it."""

    topic = "file"
    positions = 0
    file: int
    name: str
    is_given_up: bool = False  # the file gets no more bytes


class Events(JournalRecord, frozen=True):
    """The bytes `start` up to `end` of an event file."""

    topic = "events"
    file: int
    start: int
    end: int
    count: int  # 0 if the events are only for TensorBoard
    step: int | None = None  # the main series' latest; None if alerts watch none of these points
    subfolder: str = ""  # the events' intended sub-folder, if that could not be written
    remainders: str = ""  # each value's bits as a float64, less those of its float32, in Base64
    integers: str = ""  # a 1 bit for each value that is an integer, in hexadecimal
    exact: str = ""  # all the values in MessagePack, if the two fields above cannot express them
    # The event's index, a tag, and the value that W&B gets for the tag. With None, it gets nothing.
    replacements: list[tuple[int, str, Any]] = msgspec.field(default=[], name="instead")

    @property
    def positions(self) -> int:  # type: ignore[override]
        return self.count


class LogCall(JournalRecord, frozen=True):
    """The arguments of the script's `wandb.log`. The recorder turns them into a `Log`."""

    values: dict[str, Any]
    step: int | None = None
    commit: bool | None = None
    unencoded: list[str] = []  # for these three, see `Log`
    media: dict[str, str] = {}
    replaces: bool = False


class Log(JournalRecord, frozen=True):
    """Values that the script has given to `wandb.log`."""

    topic = "log"
    step: int
    # The call had no step, so the values join the row of `step` if they can.
    is_stepless: bool = msgspec.field(name="joins")
    # The call had a step and did not commit, so its row waits for the next step.
    is_uncommitted: bool = msgspec.field(name="holds")
    values: dict[str, Any]
    walltime: float
    unencoded: list[str] = msgspec.field(default=[], name="lacks")  # names of non-JSON values
    media: dict[str, str] = {}  # by name: the id of the run that has the files of that value
    replaces: bool = False  # the call named its step, so the values replace uncommitted values
    is_watched: bool = True  # alerts watch one of the values
    main_step: int | None = None  # the main series' latest, if that is not `step`


class SummaryChange(JournalRecord, frozen=True):
    """Values that are written to the run's summary, or removed from it."""

    topic = "summary"
    values: dict[str, Any]
    removed: list[str] = []
    by_script: bool = msgspec.field(default=False, name="by_program")  # to `run.summary` itself
    of_trial: bool = False  # by `add_hparams`
    unencoded: list[str] = msgspec.field(default=[], name="lacks")  # as for `Log`


class AlertCall(JournalRecord, frozen=True):
    """An alert that the script has raised."""

    topic = "alert"
    title: str
    text: str
    level: str


class Output(JournalRecord, frozen=True):
    """Lines for the run's Logs tab."""

    topic = "output"
    text: str


class Traceback(Output, frozen=True):
    """The traceback of the exception that ended the process."""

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
    """The writer was closed without ending its stream."""

    topic = "closed"


class WriterEnds(JournalRecord, frozen=True):
    """A marker that a reader puts after a writer's last batch."""


def record_of(topic: str, data: dict[str, Any]) -> JournalRecord:
    """Return a stored record. Raises ValueError unless the data has the fields of its topic."""
    kind = _KINDS.get(topic)
    if kind is None:  # a later release wrote it, and readers skip it
        return JournalRecord()
    if kind is Settings:
        msgspec.convert(data, StreamSettings)  # checks the types
    return msgspec.convert({"values": data} if kind in _VALUES_ONLY else data, kind)


def data_of(record: JournalRecord) -> Any:
    """Return a record as the dicts and lists that are stored."""
    if isinstance(record, SeriesStarts):  # thousands of lists would trigger full collections
        return {tag: (start.first, start.second) for tag, start in record.values.items()}
    data = record.values if isinstance(record, SpecValues) else record
    # The hook converts subclasses of plain types, such as NumPy's float64.
    return msgspec.to_builtins(data, enc_hook=lambda value: json.loads(json.dumps(value)))


_VALUES_ONLY = {kind for kind in _KINDS.values() if issubclass(kind, SpecValues)}
# `RunSpec` merges each of these kinds into the dict that is named after its topic.
_MERGED = (Config, ScriptConfig, Arguments, Hparams, Trials, Definitions, SeriesStarts, NotFinite)


@dataclass
class RunSpec:
    """What a journal says of its run as a whole: its `SpecRecord`s, merged. Later values win."""

    settings: StreamSettings = field(default_factory=StreamSettings)
    config: dict[str, Any] = field(default_factory=dict)
    programs_config: dict[str, Any] = field(default_factory=dict)  # the part that wandb already has
    arguments: dict[str, Any] = field(default_factory=dict)
    hparams: dict[str, Any] = field(default_factory=dict)
    trials: dict[str, dict[str, Any]] = field(default_factory=dict)
    define: dict[str, Definition] = field(default_factory=dict)
    series: dict[str, SeriesStart] = field(default_factory=dict)
    not_finite: dict[str, NonFiniteStreak | None] = field(default_factory=dict)
    end: End | None = None
    version: int = 0  # grows with every change

    def apply(self, record: SpecRecord) -> None:
        """Merge a record into the spec."""
        if isinstance(record, Settings):
            self.settings = self.settings.updated(record.values)
        elif isinstance(record, End):
            self.end = record
        elif isinstance(record, _MERGED):
            getattr(self, record.topic).update(record.values)
        if isinstance(record, Config):  # also a `ScriptConfig`
            self.config.update(record.values)
            # Hparams win over the config, but not over a later change.
            self.hparams.update({k: v for k, v in record.values.items() if k in self.hparams})
        self.version += 1

    def as_records(self) -> list[SpecRecord]:
        """Return records that add up to a copy of the spec."""
        settings = msgspec.to_builtins(self.settings)
        others = settings.pop("others", {})
        records: list[SpecValues] = [Settings(others | settings)]
        records += [kind(getattr(self, kind.topic).copy()) for kind in _MERGED]
        return [*(record for record in records if record.values), *filter(None, [self.end])]

    def copy(self) -> "RunSpec":
        """Return a copy. Another thread may be changing the original."""
        fields = vars(self).copy()  # first, so that a change made meanwhile is a new version
        return RunSpec(**{name: copy.copy(value) for name, value in fields.items()})

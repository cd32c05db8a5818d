"""The kinds of journal record, and the run settings that they add up to."""

import copy
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, TypedDict

import msgspec

from tbshim._folder.series import NonFiniteStreak, SeriesStart

# What a journal's `settings` records add up to. docs/formats.md refers to these fields.


class StreamSettings(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Each record has some of the fields, and a later one wins."""

    # Which run the user has asked for, as wandb names it.
    project: str | None = None
    entity: str | None = None
    run_id: str | None = None
    resume: str | bool | None = None
    resume_from: str | None = None
    fork_from: str | None = None
    mode: str | None = None
    slot: str | None = None  # the run's key, with `rank="all"`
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
    is_restart: bool = False  # by the word of Slurm or torchrun
    slurm: dict[str, Any] | None = None
    command: list[str] = []  # `sys.argv`, redacted
    host: str | None = None
    git_commit: str | None = None
    withheld: list[str] = []  # what wandb's settings keep from W&B; see `withheld()`
    error: str | None = None  # the last line of the exception that the process has died of

    # What the folder had when the stream began, which orders streams without a clock.
    format: int = 4  # or an earlier one
    time: float = 0
    has_company: bool = False  # another writer may have been live
    earlier: int = 0  # how many journals
    part: int = 0  # how often this journal has been begun anew, since its folder had gone
    last_other_file: str | None = None  # the latest of another writer's event files, or ""

    # How far the job has got.
    has_run: bool = False  # it has made a call for W&B
    has_second_step: bool = False
    main_series: str | None = None
    first_curve_at: float = 0  # when it first had a main series
    main_went_back_to: int | None = None  # the lowest such step
    asked_before_any_step: str | None = None  # for `writer.run`, or by calling `wandb.init`
    repeated_texts: list[str] = []  # tags that were taken for arguments, and have come again

    # For a stream in a run of the script's.
    home: str | None = None  # the path to the folder that keeps the run
    is_held_back: bool = False  # its labels and config wait until it shows itself the trainer
    is_id_made_up: bool = False  # by wandb, for a disabled run
    logged_before: list[str] = []  # to a disabled run, before the writer joined it

    stands_in_for: str | None = None  # the log folder, for a stream that is kept elsewhere
    others: dict[str, Any] = {}  # the fields that only other formats have

    @property
    def is_in_script_run(self) -> bool:
        return self.home is not None

    def updated(self, data: Mapping[str, Any]) -> "StreamSettings":
        """Return a copy with a record's fields. Raises ValueError if one has the wrong type."""
        others = {name: data[name] for name in data.keys() - set(self.__struct_fields__)}
        fields = {**msgspec.structs.asdict(self), **data, "others": self.others | others}
        return msgspec.convert(fields, StreamSettings)

    def as_data(self) -> dict[str, Any]:
        """Return one record's data that would give these settings."""
        data: dict[str, Any] = msgspec.to_builtins(self)
        others = data.pop("others", {})
        return {**others, **data}

    def given(self, names: Iterable[str]) -> dict[str, Any]:
        """Return those of some fields that have a value."""
        return {name: value for name in names if (value := getattr(self, name))}


# The kinds of record that a journal has. docs/formats.md says how each is stored.
#
# A new kind is a subclass with a `topic` of its own. A reader checks each line against its class,
# so an odd record costs only itself.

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


class ScriptConfig(Config, frozen=True):
    """The same, which the script has given to wandb itself."""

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
    """The script's calls of `define_metric`, by name."""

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
    values: dict[str, NonFiniteStreak | None]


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
    remainders: str = ""  # for these three, see `ExactValues`
    integers: str = ""
    exact: str = ""
    # What W&B gets in the place of a value: by the event's index and the tag. None is nothing.
    replacements: list[tuple[int, str, Any]] = msgspec.field(default=[], name="instead")

    @property
    def positions(self) -> int:
        return self.count


# Calls that are for W&B alone.


class LogCall(JournalRecord, frozen=True):
    """The arguments of the script's `wandb.log`. The recorder makes a `Log` of it."""

    values: dict[str, Any]
    step: int | None = None
    commit: bool | None = None
    unencoded: list[str] = []  # see `Log`
    media: dict[str, str] = {}
    replaces: bool = False


class Log(JournalRecord, frozen=True):
    """Values that the script has given to `wandb.log`."""

    topic = "log"
    step: int
    is_stepless: bool = msgspec.field(
        name="joins"
    )  # the call had no step, so they join the row of this one if they can
    is_uncommitted: bool = msgspec.field(
        name="holds"
    )  # it had a step and did not commit, so its row waits for the next step
    values: dict[str, Any]
    walltime: float
    unencoded: list[str] = msgspec.field(
        default=[], name="lacks"
    )  # the names of the values that could not be made into JSON
    media: dict[str, str] = {}  # by name: the id of the run that has the files of that value
    replaces: bool = False  # the call named its step, so they replace what has not been committed
    is_watched: bool = True  # alerts go by one of its values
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
    """An alert of the script's."""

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


# The run spec: what a stream's journal says of its run as a whole, such as its name and config.


@dataclass
class RunSpec:
    """The `SpecRecord`s of each kind, merged so that later values win."""

    settings: StreamSettings = field(default_factory=StreamSettings)
    config: dict[str, Any] = field(default_factory=dict)
    programs_config: dict[str, Any] = field(default_factory=dict)  # the part that wandb has had
    arguments: dict[str, Any] = field(default_factory=dict)
    hparams: dict[str, Any] = field(default_factory=dict)
    trials: dict[str, dict[str, Any]] = field(default_factory=dict)
    define: dict[str, Definition] = field(default_factory=dict)
    series: dict[str, SeriesStart] = field(default_factory=dict)
    not_finite: dict[str, NonFiniteStreak | None] = field(default_factory=dict)
    end: End | None = None
    version: int = 0  # grows with every change

    def apply(self, record: SpecRecord) -> None:
        """Merge in a record."""
        match record:
            case Settings(values):
                self.settings = self.settings.updated(values)
            case Config(values):
                self.config.update(values)
                if isinstance(record, ScriptConfig):
                    self.programs_config.update(values)
                # Hparams win over the config, but not over a later change.
                self.hparams.update({k: v for k, v in values.items() if k in self.hparams})
            case Arguments(values):
                self.arguments.update(values)
            case Hparams(values):
                self.hparams.update(values)
            case Trials(trials):
                self.trials.update(trials)
            case Definitions(definitions):
                self.define.update(definitions)
            case SeriesStarts(series):
                self.series.update(series)
            case NotFinite(divergences):
                self.not_finite.update(divergences)
            case End():
                self.end = record
        self.version += 1

    def as_records(self) -> list[SpecRecord]:
        """Return records that hold a copy of the whole spec."""
        spec = self.copy()
        records: list[SpecValues] = [
            Settings(spec.settings.as_data()),
            Config(spec.config),
            ScriptConfig(spec.programs_config),
            Arguments(spec.arguments),
            Hparams(spec.hparams),
            Trials(spec.trials),
            Definitions(spec.define),
            SeriesStarts(spec.series),
            NotFinite(spec.not_finite),
        ]
        return [*(record for record in records if record.values), *filter(None, [spec.end])]

    def copy(self) -> "RunSpec":
        """Return a copy. Another thread may be changing the original."""
        fields = vars(self).copy()  # first, so that a change made meanwhile is a new version
        return RunSpec(**{name: copy.copy(value) for name, value in fields.items()})

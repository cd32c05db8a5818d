"""What a journal's `settings` records add up to. docs/formats.md refers to these fields."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec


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
    prefix: str = ""  # of a second writer in the program's run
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

    # For a stream in a run of the program's.
    home: str | None = None  # the path to the folder that keeps the run
    is_held_back: bool = False  # its labels and config wait until it shows itself the trainer
    is_id_made_up: bool = False  # by wandb, for a disabled run
    logged_before: list[str] = []  # to a disabled run, before the writer joined it

    stands_in_for: str | None = None  # the log folder, for a stream that is kept elsewhere
    others: dict[str, Any] = {}  # the fields that only other formats have

    @property
    def is_in_programs_run(self) -> bool:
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

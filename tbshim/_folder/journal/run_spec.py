"""The run spec: what a stream's journal says of its run as a whole, such as its name and config."""

import copy
from dataclasses import dataclass, field
from typing import Any

from tbshim._folder.journal import record_kinds as kinds
from tbshim._folder.journal.series import NotFiniteRun, SeriesStart
from tbshim._folder.journal.stream_settings import StreamSettings


@dataclass
class RunSpec:
    """The `SpecRecord`s of each kind, merged so that later values win."""

    settings: StreamSettings = field(default_factory=StreamSettings)
    config: dict[str, Any] = field(default_factory=dict)
    programs_config: dict[str, Any] = field(default_factory=dict)  # the part that wandb has had
    arguments: dict[str, Any] = field(default_factory=dict)
    hparams: dict[str, Any] = field(default_factory=dict)
    trials: dict[str, dict[str, Any]] = field(default_factory=dict)
    define: dict[str, kinds.Definition] = field(default_factory=dict)
    series: dict[str, SeriesStart] = field(default_factory=dict)
    not_finite: dict[str, NotFiniteRun | None] = field(default_factory=dict)
    end: kinds.End | None = None
    version: int = 0  # grows with every change

    def apply(self, record: kinds.SpecRecord) -> None:
        """Merge in a record."""
        match record:
            case kinds.Settings(values):
                self.settings = self.settings.updated(values)
            case kinds.Config(values):
                self.config.update(values)
                if isinstance(record, kinds.ProgramsConfig):
                    self.programs_config.update(values)
                # Hparams win over the config, but not over a later change.
                self.hparams.update({k: v for k, v in values.items() if k in self.hparams})
            case kinds.Arguments(values):
                self.arguments.update(values)
            case kinds.Hparams(values):
                self.hparams.update(values)
            case kinds.Trials(trials):
                self.trials.update(trials)
            case kinds.Definitions(definitions):
                self.define.update(definitions)
            case kinds.SeriesStarts(series):
                self.series.update(series)
            case kinds.NotFinite(divergences):
                self.not_finite.update(divergences)
            case kinds.End():
                self.end = record
        self.version += 1

    def as_records(self) -> list[kinds.SpecRecord]:
        """Return records that hold a copy of the whole spec."""
        spec = self.copy()
        records: list[kinds.SpecValues] = [
            kinds.Settings(spec.settings.as_data()),
            kinds.Config(spec.config),
            kinds.ProgramsConfig(spec.programs_config),
            kinds.Arguments(spec.arguments),
            kinds.Hparams(spec.hparams),
            kinds.Trials(spec.trials),
            kinds.Definitions(spec.define),
            kinds.SeriesStarts(spec.series),
            kinds.NotFinite(spec.not_finite),
        ]
        return [*(record for record in records if record.values), *filter(None, [spec.end])]

    def copy(self) -> "RunSpec":
        """Return a copy. Another thread may be changing the original."""
        fields = vars(self).copy()  # first, so that a change made meanwhile is a new version
        return RunSpec(**{name: copy.copy(value) for name, value in fields.items()})

"""The run spec: what a stream's journal says of its run as a whole, such as its name and config."""

from dataclasses import dataclass, field
from typing import Any

from tbshim._base.records import JournalRecord
from tbshim._folder.journal.stream_settings import StreamSettings

# Records of these topics take no position in their stream. Each is a field of RunSpec.
SPEC_TOPICS = (
    *("settings", "config", "arguments", "hparams", "trials", "define"),
    *("series", "not_finite", "end"),
)


@dataclass
class RunSpec:
    """The records of each topic, merged so that later values win."""

    settings: StreamSettings = field(default_factory=StreamSettings)
    config: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)  # config that was logged as text
    hparams: dict[str, Any] = field(default_factory=dict)
    trials: dict[str, Any] = field(default_factory=dict)  # by name: the hparams and the metrics
    define: dict[str, Any] = field(default_factory=dict)  # the program's `define_metric` calls
    series: dict[str, Any] = field(default_factory=dict)  # by tag: a `Series`, as a list
    not_finite: dict[str, Any] = field(default_factory=dict)  # by tag: a `Divergence`, or None
    end: dict[str, Any] = field(default_factory=dict)  # `exit_code` and `time`, once it has ended
    version: int = 0  # grows with every change

    def apply(self, record: JournalRecord) -> None:
        """Merge in a record of one of the SPEC_TOPICS."""
        if record.topic == "settings":
            self.settings = self.settings.updated(record.data)
        else:
            getattr(self, record.topic).update(record.data)
        if record.topic == "config":  # hparams win over the config, but not over a later change
            self.hparams.update({k: v for k, v in record.data.items() if k in self.hparams})
        self.version += 1

    def as_records(self) -> list[JournalRecord]:
        """Return records that hold a copy of the whole spec."""
        by_topic = {"settings": self.settings.as_data(), **self._copy_mappings()}
        return [JournalRecord(topic, data) for topic, data in by_topic.items() if data]

    def copy(self) -> "RunSpec":
        """Return a copy. Another thread may be changing the original."""
        version = self.version  # first, so that a change made meanwhile is seen as one
        return RunSpec(self.settings, **self._copy_mappings(), version=version)

    def _copy_mappings(self) -> dict[str, dict[str, Any]]:
        return {topic: dict(getattr(self, topic)) for topic in SPEC_TOPICS if topic != "settings"}

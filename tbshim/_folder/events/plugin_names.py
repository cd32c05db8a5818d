"""TensorFlow 1 says only in a tag's first event whether its tensors are images, text and so on."""

from pathlib import Path
from typing import Any

from tbshim._folder.events.framing import events_in


class FirstMetadata:
    """Completes the events of one file, for a reader that has skipped the earlier ones."""

    def __init__(self, path: Path) -> None:
        self._unread = events_in(path)
        self._by_tag: dict[str, Any] = {}

    def complete(self, event: Any) -> None:
        """Give each tensor that names no plugin the metadata of its tag."""
        for value in event.summary.value:
            is_unnamed = value.HasField("tensor") and not value.metadata.plugin_data.plugin_name
            if is_unnamed and (metadata := self._metadata_of(value.tag)):
                value.metadata.CopyFrom(metadata)

    def _metadata_of(self, tag: str) -> Any:
        """The file is read only as far as the tag's first event."""
        while tag not in self._by_tag and (event := next(self._unread, None)):
            for value in event.summary.value:
                self._by_tag.setdefault(value.tag, value.metadata)
        return self._by_tag.get(tag)

"""How a command reaches W&B, for all the runs that it works on."""

from tbshim._base.reporter import Reporter
from tbshim._settings.config import WandBConfig
from tbshim._upload.protocols import Server
from tbshim._wandb import sdk
from tbshim._wandb.client import WandbClient
from tbshim._wandb.graphql import Wait, sleep
from tbshim._wandb.options import (
    NOT_THE_TRAINER,
    is_offline_for_want_of_key,
    lacks_key,
    mode_of,
    options_for,
)
from tbshim._wandb.part_sender import WandbSync
from tbshim._wandb.server import WandbServer


class WandbAccess:
    """See `Access`. The constructor starts wandb's core process.

    `wait` waits out a rate limit. It raises ValueError if wandb refuses a setting, and MissingPart.
    """

    def __init__(self, config: WandBConfig, reporter: Reporter, wait: Wait = sleep) -> None:
        self._options = options_for(config, reporter) | NOT_THE_TRAINER
        sdk.start_core()
        self.project: str | None = self._options.get("project")
        self.entity: str | None = self._options.get("entity")
        self._server = WandbServer(self._options, wait=wait)
        self.server: Server = self._server

    def is_offline(self) -> bool:
        return mode_of(self._options) == "offline" or lacks_key(self._options)

    def lacks_key(self) -> bool:
        """Return whether the runs are to be online, but there is no API key."""
        return is_offline_for_want_of_key(self._options)

    def part_sender(self) -> WandbSync | None:
        """Return None if nothing is to reach the server."""
        return None if self.is_offline() else WandbSync(self._options)

    def client(self, reporter: Reporter) -> WandbClient:
        return WandbClient(self._options, reporter, server=self._server)

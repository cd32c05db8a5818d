"""How a writer reaches W&B: from a thread, through the standby, or not at all."""

import dataclasses
import os
import sys
from typing import TYPE_CHECKING, Any, TypeAlias

from tbshim._base import stores
from tbshim._base.config import WandBConfig
from tbshim._base.guard import Reporter
from tbshim._base.orders import Order
from tbshim._base.worker import Flag, exiting
from tbshim._trainer.standby import own_environment, standby
from tbshim._trainer.uploader import RemoteShare, remote_share_for

if TYPE_CHECKING:
    from tbshim._wandb.ownership import Share

AnyShare: TypeAlias = "Share | RemoteShare"


class Destination:
    def __init__(self, cfg: WandBConfig, writer_id: str, reporter: Reporter) -> None:
        self.is_wandb = cfg.mode != "disabled"
        self.is_remote = self.is_wandb and cfg.uploader == "process"
        self.options: dict[str, Any] = {"mode": "disabled"}
        self._writer_id, self._reporter = writer_id, reporter
        self._standby_knows: Flag | None = None
        self._ownership: Any = None
        # The standby cannot unpickle a class of the program's.
        plain = {field.name: getattr(cfg, field.name) for field in dataclasses.fields(WandBConfig)}
        wandb_dir = cfg.wandb_dir and stores.local_folder(os.fspath(cfg.wandb_dir))
        plain |= {"config": None, "local_dir": None, "wandb_dir": wandb_dir}
        self._cfg = WandBConfig(**plain)
        if self.is_wandb and not self.is_remote:
            # Imported here and now: not on other ranks, and not in a thread, where it would
            # fail at exit and could deadlock a forked child.
            from tbshim._wandb import ownership, sdk

            self._ownership, self.options = ownership, sdk.options_for(self._cfg, reporter)

    def expect(self, writer: Any) -> None:
        if self._ownership:
            self._ownership.expect(writer)

    def stop_expecting(self, writer: Any) -> None:
        if self._ownership:
            self._ownership.stop_expecting(writer)

    def join(self, writer: Any) -> "AnyShare | None":
        """Find the run that a writer is to feed, and have the standby watch it."""
        order = Order(writer.log_dir, self._cfg, {}, own_environment(), list(sys.argv))
        if self.is_remote:
            self._watch(order)
            return remote_share_for(writer, order)
        # Without W&B, a disabled run of the program's still says what a later sync is to make.
        run = getattr(sys.modules.get("wandb"), "run", None)
        if not (self.is_wandb or getattr(run, "disabled", False)):
            return None
        from tbshim._wandb.ownership import share_for

        share = share_for(writer)
        if self.is_wandb and self._cfg.standby and share.dies_with_us and not exiting.is_set:
            self._watch(order._replace(options=share.options))
        return share

    def wait_for_standby(self) -> None:
        """Then what has been flushed reaches W&B, whatever happens next."""
        told, self._standby_knows = self._standby_knows, None
        if told:
            told.wait(1)

    def dismiss_standby(self) -> None:
        standby.forget(self._writer_id)

    def _watch(self, order: Order) -> None:
        self._standby_knows = standby.watch(self._writer_id, order, self._reporter)

"""A writer that needs neither torch nor tensorboardX. The jobs of `tbshim check` use it."""

from tensorboard.compat.proto.summary_pb2 import Summary

from tbshim._settings.config import WandBConfig
from tbshim._writer.api.base_writer import BaseWriter


class PlainWriter(BaseWriter):
    """It has `log` for numbers and texts."""

    def __init__(self, log_dir: str, config: WandBConfig) -> None:
        self.purge_step = None
        settings = self._tbshim_configure(log_dir, config)
        self._tbshim_start(settings, suffix="", flush_secs=0, logs=True)

    def add_png(self, tag: str, png: bytes, step: int) -> None:
        value = Summary.Value(tag=tag, image=Summary.Image(encoded_image_string=png))
        self.file_writer.add_summary(Summary(value=[value]), step)

"""Takes secrets out of an event: the one way in which our event files differ from torch's."""

from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from tbshim._base import redact


def remove_secrets(event: Any) -> None:
    """Redact an event's tags, texts and hyperparameters, in place. Without any, no byte changes."""
    for value in event.summary.value:
        plugin = value.metadata.plugin_data
        if plugin.plugin_name == "hparams":
            plugin.content = _redacted_hparams(plugin.content)
        elif plugin.plugin_name in ("text", ""):
            _redact_texts(value)
        if (tag := redact.scrub_name(value.tag)) != value.tag:
            value.tag = tag


def _redact_texts(value: Any) -> None:
    tag = value.tag.removesuffix("/text_summary")
    for index, encoded in enumerate(value.tensor.string_val):
        text = redact.logged_text(tag, encoded.decode(errors="surrogateescape"))
        value.tensor.string_val[index] = text.encode(errors="surrogateescape")


def _redacted_hparams(content: bytes) -> bytes:
    try:
        data = HParamsPluginData.FromString(content)
    except DecodeError:
        return content
    settings = list(data.session_start_info.hparams.items())
    for info in data.experiment.hparam_infos:
        settings += [(info.name, choice) for choice in info.domain_discrete.values]
    for name, setting in settings:  # first, since one may quote a secret that a later one names
        redact.learn_from(setting.string_value)
        redact.remember_if_secret(name, setting.string_value)
    has_changed = False
    for name, setting in settings:
        text = setting.string_value
        clean = redact.REDACTED if redact.remember_if_secret(name, text) else redact.scrub(text)
        if clean != text:
            setting.string_value = clean
            has_changed = True
    for info in data.experiment.metric_infos:
        if (tag := redact.scrub_name(info.name.tag)) != info.name.tag:
            info.name.tag = tag
            has_changed = True
    return bytes(data.SerializeToString()) if has_changed else content

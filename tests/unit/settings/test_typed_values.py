"""Lists, durations and dates as people type them."""

import time
from datetime import datetime

import pytest

from tbshim._base.reporter import Reporter
from tbshim._cli import arguments
from tbshim._folder.log_folder import open_folder
from tbshim._folder.record_kinds import StreamSettings
from tbshim._rows.tag_mapping import TagMapping
from tbshim._settings import variables
from tbshim._settings.config import WandBConfig
from tbshim._settings.defaults import server_lag, with_defaults

BOTH = ["prompts/*", "grad norm"]


@pytest.mark.parametrize(
    ("text", "globs"),
    [
        ('"prompts/*"', BOTH[:1]),
        ("[prompts/*]", BOTH[:1]),
        ("prompts/*, grad norm,", BOTH),
        ("'prompts/*,grad norm'\r\n", BOTH),
        ("“prompts/*, grad norm”", BOTH),
        ("\"prompts/*\", 'grad norm'", BOTH),
        ('"prompts/*" "grad norm"', BOTH),
        ('["prompts/*", "grad norm"]', BOTH),
        ("\"['prompts/*','grad norm']\"", BOTH),
        ("[prompts/*, grad norm]", BOTH),
        ("prompts/*\n  grad norm\n", BOTH),
        ("[train]", ["[train]"]),
        ("layer[1,2]/*, * vs *, Adam's lr", ["layer[1,2]/*", "* vs *", "Adam's lr"]),
        ("[]", []),
    ],
)
def test_lists(text, globs, monkeypatch):
    monkeypatch.setenv("TBSHIM_EXCLUDE", text)
    assert with_defaults(WandBConfig()).exclude == globs
    assert arguments.parser().parse_args(["sync", ".", "--exclude", text]).exclude == globs


def test_each_side_of_a_pair_may_have_quotes():
    assert variables.pairs('"lm loss"="train/loss", a=b') == {"lm loss": "train/loss", "a": "b"}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("300", 300), ("2.5", 2.5), ("1e3", 1000), ("2m", 120), ("5min", 300), ('"5 Mins"', 300),
     ("500ms", 0.5), ("1h", 3600), ("0.5 hours", 1800), ("1m 30s", 90), ("00:05:00", 300)],
)  # fmt: skip
def test_durations(text, seconds, monkeypatch):
    monkeypatch.setenv("TBSHIM_CLOSE_TIMEOUT", text)
    monkeypatch.setenv("TBSHIM_SERVER_LAG", text)
    parse = arguments.parser().parse_args
    assert with_defaults(WandBConfig()).close_timeout == server_lag() == seconds
    assert parse(["status", ".", "--max-lag", text]).max_lag == seconds
    assert parse(["sync", ".", "--close-timeout", text]).close_timeout == seconds


@pytest.mark.parametrize(
    "text", ["2026/12/02", "2026-12-2", "2026.12.02", "20261202", "2026/12/02 00:00"]
)
def test_dates(text):
    assert variables.timestamp(text) == datetime(2026, 12, 2).timestamp()


@pytest.mark.parametrize(("text", "days"), [("7 days", 7), ("2W ago", 14), ("1 month", 30)])
def test_ages(text, days):
    before = time.time()
    assert before <= variables.timestamp(text) + days * 86400 <= time.time()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--since=1M", "minutes or months"),
        ("--since=7", "an age with its unit"),
        ("--since=01/02/2026", "the year first"),
        ("--since=2026-13-01", "is no time"),
        ("--close-timeout=5:00", "use 5h00m or 5m00s"),
        ("--close-timeout=5 steps", "'steps' is no unit"),
        ("--close-timeout=nan", "is no duration"),
        ("--exclude=a/* b/*", "'a/*,b/*' for several"),
        ("--exclude={a,b}/*", "write each one out"),
    ],
)
def test_what_is_ambiguous_is_named(flag, cause, capsys):
    with pytest.raises(SystemExit):
        arguments.parser().parse_args(["sync", ".", flag])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("text", ["-1", '"last"'])
def test_the_last_rank(text, monkeypatch):
    monkeypatch.setenv("TBSHIM_RANK", text)
    assert with_defaults(WandBConfig()).rank == "last"


def test_the_hint_for_megatrons_series(caplog):
    mapping = TagMapping(StreamSettings(), Reporter())
    assert mapping["loss vs samples"] is None
    mapping.report_tags_without_axis()
    assert caplog.text.endswith("To send them, set TBSHIM_AXES=megatron\n")


def test_only_a_mirror_is_taken_for_a_url(tmp_path):
    path = tmp_path / "tbshim-stores" / "s3" / "run"
    assert str(open_folder(path)) == str(path)
    assert str(open_folder(open_folder("s3://bucket/run").path / "a")) == "s3://bucket/run/a"

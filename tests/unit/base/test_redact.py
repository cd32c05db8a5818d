"""What counts as a secret, and configs past the limits."""

import functools

import pytest
from jobs import Job, RecordingReporter

from tbshim._base import redact
from tbshim._base.plain_data import plain_config


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(redact, "_known", set())


def test_all_that_is_under_a_secrets_name_is_redacted():
    long = "a_made_up_key_of_some_length"
    config = {
        "quote": f"{long} in us-east-1",
        "tokens": {"hf_token": ["a", "b"], "special": ["<s>"]},
        "credentials": {"user": "u", "pass": "p", "region": "us-east-1", "id": long},
        "api_keys": ("k",),
        "stop_token": ["end"],
        "secrets": {},
    }
    assert plain_config(config, None) == {
        "quote": "[redacted] in us-east-1",
        "tokens": {"hf_token": "[redacted]", "special": ["<s>"]},
        "credentials": "[redacted]",
        "api_keys": "[redacted]",
        "stop_token": ["end"],
        "secrets": {},
    }


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("postgres://user:p@ss@db:5432/x", "postgres://user:[redacted]@db:5432/x"),
        ("redis://:pw@host", "redis://:[redacted]@host"),
        ("https://ghp_madeUpMadeUpMadeUp00@host/r", "https://[redacted]@host/r"),
        ("https://h/x?sv=1&sig=a%2Fb#top", "https://h/x?sv=1&sig=[redacted]#top"),
        ("h/x?x-goog-signature=ab", "h/x?x-goog-signature=[redacted]"),
        ('{"authorization": "basic dTpw"}', '{"authorization": "[redacted]"}'),
        ("-H 'Bearer eyJhbGciOiJIUzI1NiJ9.e30'", "-H 'Bearer [redacted]'"),
        ("AccountName=a;AccountKey=b+/==;c=d", "AccountName=a;AccountKey=[redacted];c=d"),
        ("https://host:8080/a@b?n=1, a Bearer bond, ssh://git@host", None),
    ],
)
def test_shapes(text, clean):
    assert redact.scrub(text) == (clean or text)


FILLER = "madeUp00" * 5
ISSUED = [
    *(start + FILLER for start in ("sk-", "sk-proj-a_b-", "sk-ant-api03-", "hf_", "wandb_v1_")),
    *(start + FILLER for start in ("ghp_", "github_pat_", "glpat-", "AIza", "ya29.", "nvapi-")),
    *(start + FILLER for start in ("xoxb-1-", "https://hooks.slack.com/services/T0/B0/")),
    "https://discord.com/api/webhooks/1/" + FILLER,
    "AKIA" + "MADEUP00" * 2,
    f"eyJ{FILLER}.eyJ{FILLER}.{FILLER}",
    "-----BEGIN {0}-----\n{1}\n-----END {0}-----".format("RSA PRIVATE KEY", FILLER),
]


@pytest.mark.parametrize("key", ISSUED, ids=lambda key: key[:12])
def test_an_issued_key_is_known_by_its_shape_under_any_name(key):
    config = plain_config({"judge": key, "note": f"use '{key}' here"}, None)
    assert config == {"judge": "[redacted]", "note": "use '[redacted]' here"}
    assert redact.command_line(["train.py", "--judge", key])[2] == "[redacted]"


def test_names_of_secrets_and_their_innocent_neighbours():
    names = "openai_key hf_auth db_pass db_pwd slack_webhook azure_connection_string sentry_dsn"
    secret = dict.fromkeys([*names.split(), "OpenAIKey", "ssh-passphrase", "webhook_url"], "x")
    plain = {
        "sort_key": "length", "forward_pass": "fused", "num_pass": 3, "pwd": "/home/me/project",
        "use_auth": True, "author": "me", "model": "sk-learn-baseline-with-more-trees",
        "head": "hf_LlamaForSequenceClassification", "commit": "0123456789" * 4,
        "data": "task-" + FILLER,
    }  # fmt: skip
    assert plain_config(secret | plain, None) == dict.fromkeys(secret, "[redacted]") | plain


@pytest.mark.parametrize("count", [3, 300])
def test_any_number_of_secrets_is_scrubbed_the_longest_first(count):
    secrets = [f"made-up-{number}" for number in range(count)] + ["made-up-1-and-more"]
    for secret in secrets:
        redact.remember(secret)
    assert redact.scrub("x".join(secrets)) == "x".join(["[redacted]"] * len(secrets))


def test_a_password_that_is_an_ordinary_word_changes_no_name(logs, wandb):
    redact.remember("training")
    job = Job(logs, wandb, project="training", notes="training")
    job.scalar("the loss in training, per token", 1.0, 1), job.close()
    assert (wandb.run.project, wandb.run.labels["notes"]) == ("training", "[redacted]")
    assert wandb.run.points() == [("the loss in training, per token", 1, 1.0)]


@pytest.mark.parametrize(
    "unit", ["a=", "token=", "://a:", "?sig=", "Bearer ", "a", " ", "eyJ-", "sk-"]
)
def test_a_long_text_of_any_pattern_is_scrubbed_in_linear_time(unit):
    """In quadratic time, this would take hours."""
    assert "text" in plain_config({"text": unit * (300_000 // len(unit))}, None)


def test_a_config_past_the_limits_is_cut_with_a_warning():
    wide = functools.reduce(lambda inner, _: [inner] * 100, range(9), 1)  # 10**18 items
    deep = functools.reduce(lambda inner, _: {"a": inner}, range(5000), 1)
    reporter = RecordingReporter()
    config = plain_config({"wide": wide, "deep": deep, "long": "x" * 10**7, "lr": 1}, reporter)
    assert (list(config), str(config["deep"]).count("{")) == (["deep", "lr"], 10)
    left_out, cut = reporter.lines
    assert left_out.startswith("'wide', 'long' is left out of W&B: a value may have 1 MB")
    assert cut == "'deep' is cut off in W&B below 10 levels"


@pytest.mark.parametrize("name", ["token", "initializer_token", "placeholderToken", "eos_token"])
def test_under_the_name_of_a_token_only_a_credential_is_a_secret(name):
    words = ["sculpture", "mossy-owl", "<|begin_of_text|>", "reserved_special_token_250", "sks2"]
    for word in [*words, "a-photo-of-my-mossy-owl-sculpture", "Rindfleischetikettierungsgesetz"]:
        config = {name: word, "dir": f"data/{word}", "argv": [f"--{name}", word, f"{name}={word}"]}
        assert plain_config(config, None) == config
        assert redact.logged_text(name, word) == word
    for credential in ["a8Fk2Lp9Qw3Zx7Cv", "0123456789abcdef" * 2, "1b9d6bcd-bbfd-4b2d-9b5d-ab8d"]:
        config = plain_config({name: credential, "note": f"with {credential}"}, None)
        assert config == {name: "[redacted]", "note": "with [redacted]"}


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("login with password=abc now", "login with password=[redacted] now"),
        ("Namespace(db_pass='two words', lr=1)", "Namespace(db_pass='[redacted]', lr=1)"),
        ("ALL,WANDB_API_KEY=k1,HF_TOKEN=k2", "ALL,WANDB_API_KEY=[redacted],HF_TOKEN=[redacted]"),
        ("db:\n  password: abc\nlr: 1", "db:\n  password: [redacted]\nlr: 1"),
        ("run --api-key abc --lr 1", "run --api-key [redacted] --lr 1"),
        ("the secret: keep going; use_auth=True, password=None, --auth --lr 1", None),
    ],
)
def test_a_named_secret_is_redacted_in_any_text_and_only_there(text, clean, logs, wandb):
    job = Job(logs, wandb).train([0])
    job.text("note", text, 1), job.text("sample", "two words", 1), job.close()
    assert wandb.run.points()[1:] == [("note", 1, clean or text), ("sample", 1, "two words")]
    assert (clean or text).encode() in next(logs.glob("*tfevents*")).read_bytes()

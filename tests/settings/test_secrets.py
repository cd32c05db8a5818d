"""The API key, and other plain secrets, reach no file and no upload."""

import json
import subprocess
from pathlib import Path

import pytest
from readback import KEY, event_files, offline_run, wait_until
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from tbshim import SummaryWriter, WandBConfig, tensorboardX

HF_TOKEN = "hf_madeUpTokenForATest"
METADATA = "wandb-metadata.json"
ARGUMENTS = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--wandb_api_key")
    parser.add_argument("--hf-token")
    args = parser.parse_args(namespace=argparse.Namespace(tensorboard_dir="logs", command=sys.argv))
    writer = SummaryWriter({config})
    for name, value in vars(args).items():
        writer.add_text(name, str(value), global_step=0)
    train(writer, range(3))
    writer.add_text("later", str(args), 2)
    writer.add_hparams({{"wandb_api_key": args.wandb_api_key}}, {{"a": 1}})
    writer.alert("failed", str(args))
    writer.add_scalar(args.wandb_api_key, args.wandb_api_key)
    assert writer.run
    print(args)
    writer.close()
    assert args.wandb_api_key not in repr((writer, vars(writer), writer.cfg, os.environ))
"""


@pytest.fixture(autouse=True)
def wandbs_files_are_kept(tmp_path, monkeypatch):
    """So that they can be searched too."""
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))


def written_files(tmp_path):
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files)
    return [path.read_bytes() for path in files]


@pytest.mark.parametrize(
    ("flag", "config"),
    [
        (["--wandb_api_key", KEY], "'logs'"),
        ([f"--wandb_api_key={KEY}"], "WandBConfig.from_args(args)"),
    ],
)
def test_a_key_on_the_command_line(flag, config, program, server, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    program(ARGUMENTS.format(config=config), *flag, "--hf-token", HF_TOKEN).ends()
    for content in (*written_files(tmp_path), *server.bodies):
        assert KEY.encode() not in content
        assert HF_TOKEN.encode() not in content
    assert not (Path.home() / ".netrc").exists()
    run = server.run if "from_args" in config else offline_run(tmp_path)
    assert run.config["wandb_api_key"] == run.config["hf_token"] == "[redacted]"
    assert len(run.rows) == 3


def test_sync_redacts_what_torchs_writer_dumped(program, sync, server, tmp_path):
    source = """
        from torch.utils.tensorboard import SummaryWriter
        with SummaryWriter("logs") as writer:
            writer.add_text("command", f"train.py {sys.argv[1]}")
            writer.add_text("hf_token", sys.argv[1])
            train(writer, range(3))
    """
    program(source, HF_TOKEN).ends()
    sync("logs", "--mode=offline").ends()  # which leaves wandb's files to look at
    sync("logs").ends()
    assert server.run.config == {"command": "train.py [redacted]", "hf_token": "[redacted]"}
    (torchs_own,) = tmp_path.glob("logs/*tfevents*")
    holding_it = [content for content in written_files(tmp_path) if HF_TOKEN.encode() in content]
    assert holding_it == [torchs_own.read_bytes()]


def test_later_text_is_redacted_only_if_it_looks_like_a_key(logs, tmp_path):
    with SummaryWriter(logs) as writer:
        writer.add_scalar("loss", 1.0, 1)
        writer.add_text("next token", "tomorrow", 1)
        writer.add_text("hf_token", "hf_yetAnotherMadeUpToken", 1)
    (row,) = offline_run(tmp_path).rows
    assert (row["next token"], row["hf_token"]) == ("tomorrow", "[redacted]")


@pytest.mark.parametrize("writer_class", [SummaryWriter, tensorboardX.SummaryWriter])
def test_event_files_hold_all_but_the_secrets(writer_class, logs):
    issued = "sk-" + "madeUp00" * 4
    with writer_class(str(logs), config=WandBConfig(mode="disabled", api_key=KEY)) as writer:
        writer.add_text("db_pass", "short")
        writer.add_text("args", '{"hub_token": "madeUpInJson", "lr": 1}')
        writer.add_scalar(f"of_{KEY}", 1.0, 1), writer.add_scalars(KEY, {issued: 1.0}, 1)
        writer.tb_writer.add_text("note", f"with {issued}.", 1)
        writer.add_text("token", "tomorrow", 1)
        writer.add_hparams({"db_pwd": "madeUpPwd", "note": KEY, "lr": 0.5}, {f"at_{KEY}": 1})
    for path in logs.rglob("*"):
        held = str(path).encode() + (path.read_bytes() if path.is_file() else b"")
        assert not [s for s in (KEY, issued, "madeUpInJson", "madeUpPwd") if s.encode() in held]
    values = [v for (file,) in event_files(logs).values() for e in file for v in e.summary.value]
    assert [text.decode() for value in values for text in value.tensor.string_val] == [
        "[redacted]",
        '{"hub_token": "[redacted]", "lr": 1}',
        "with [redacted].",
        "tomorrow",
    ]
    (start,) = [value for value in values if value.tag.endswith("session_start_info")]
    hparams = parse_session_start_info_plugin_data(start.metadata.plugin_data.content).hparams
    assert (hparams["lr"].number_value, hparams["note"].string_value) == (0.5, "[redacted]")


def test_which_settings_are_secrets(logs, tmp_path):
    secret = {
        "hf_token": "a", "HF-Token": "b", "hubToken": "c", "auth_token": "d", "password": 1234,
        "db_passwd": "e", "client_secret": "f", "aws_secret_access_key": "g", "apiKey": "h",
    }  # fmt: skip
    plain = {
        "tokenizer_model": "llama.model", "train_tokens": 10**9, "eos_token": "end",
        "fim_token": "<fim>", "calculate_per_token_loss": True, "flops_per_token": 6.0,
        "json_key": "text", "use_auth_token": False, "wandb_api_key": None,
    }  # fmt: skip
    dump = '{"hub_token": "hf_anotherMadeUpOne", "lr": 1}'
    config = {**secret, **plain, "nested": [secret], "dump": dump}
    with SummaryWriter(logs, config=WandBConfig(config=config)) as writer:
        writer.add_scalar("a", 1, 1)
    redacted = dict.fromkeys(secret, "[redacted]")
    dump = '{"hub_token": "[redacted]", "lr": 1}'
    assert offline_run(tmp_path).config == {**redacted, **plain, "nested": [redacted], "dump": dump}


@pytest.mark.parametrize("source", ["variable", "config", "config, in a process", "netrc", "login"])
def test_a_known_key_under_an_innocent_flag(source, program, server, tmp_path, monkeypatch):
    code = """
        key, source = sys.argv[2], sys.argv[3]
        if source == "login":
            import wandb
            wandb.login(key=key), os.remove(os.path.expanduser("~/.netrc"))
        config = WandBConfig(
            api_key=key if "config" in source else None,
            uploader="process" if "process" in source else "thread",
            config={"command": " ".join(sys.argv)}, notes=key, tags=[key], name=key, group=key,
        )
        with SummaryWriter("logs", config=config) as writer:
            writer.add_scalar(f"loss of {key}", 1.0, 1), writer.add_text("text", f"with {key}", 1)
            writer.update_summary({"best": key}), writer.alert(key, key)
            if writer.run:
                writer.run.log({"theirs": [key], key: 1})
    """
    if source != "variable":
        monkeypatch.delenv("WANDB_API_KEY")
    netrc = Path.home() / ".netrc"
    if source == "netrc":
        netrc.write_text(f"machine {server.url.removeprefix('http://')} login user password {KEY}")
        netrc.chmod(0o600)
    program(code, "--key", KEY, source).ends()
    netrc.unlink(missing_ok=True)
    assert server.run.rows[0]["text"] == "with [redacted]"
    assert not any(KEY.encode() in data for data in (*written_files(tmp_path), *server.bodies))


def test_secrets_that_their_shape_gives_away(logs, server):
    text = "https://me:p4ss@host/x?X-Amz-Signature=abc1&n=1 Authorization: Bearer t0k.en"
    clean = "https://me:[redacted]@host/x?X-Amz-Signature=[redacted]&n=1 Authorization: Bearer"
    config = WandBConfig(config={"url": text}, notes=text, tags=["s3://me:p4ss@host"])
    with SummaryWriter(logs, config=config) as writer:
        writer.add_scalar("a", 1.0, 1), writer.alert("title", text)
    run = server.run
    assert {run.config["url"], run.fields["notes"], run.alerts[0]["text"]} == {
        clean + " [redacted]"
    }
    assert run.fields["tags"] == ["s3://me:[redacted]@host"]


@pytest.mark.parametrize("asks_for_run", [False, True])
def test_what_wandb_collects_by_itself(asks_for_run, program, server, tmp_path, monkeypatch):
    secrets = [KEY, HF_TOKEN, "madeUpInGit" * 3, "madeUpInCode", "madeUpInDefaults"]
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_EXPORT_ENV", f"ALL,WANDB_API_KEY={KEY},HF_TOKEN={HF_TOKEN}")
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    monkeypatch.delenv("WANDB_X_DISABLE_STATS")
    Path("config-defaults.yaml").write_text("db_password:\n  value: madeUpInDefaults")
    Path("edited.py").write_text("")
    for command in (
        "init",
        f"remote add origin https://{secrets[2]}@example.invalid/repository",
        "add edited.py",
        "-c user.name=test -c user.email=test@example.invalid commit -m first",
    ):
        subprocess.run(["git", *command.split()], check=True, capture_output=True)
    Path("edited.py").write_text("password = 'madeUpInCode'")
    source = f"""
        password = "madeUpInCode"
        with SummaryWriter("logs") as writer:
            train(writer, range(3))
            assert not {asks_for_run} or writer.run
            assert writer.url
            pause()
    """
    job = program(source, "--hf-token", HF_TOKEN).wait_paused()
    wait_until(lambda: asks_for_run or b"job_id" in server.run.files.get(METADATA, b""))
    job.resume().ends()
    written = [path.read_bytes() for path in tmp_path.glob("logs/**/*") if path.is_file()]
    assert [s for s in secrets if any(s.encode() in b for b in (*written, *server.bodies))] == []
    files = server.run.files
    assert b'password = "[redacted]"' in files["code/program0.py"]
    assert b"+password = '[redacted]'" in files["diff.patch"]
    if not asks_for_run:
        metadata = json.loads(files[METADATA])
        assert (metadata["args"], metadata["slurm"]["job_id"]) == (
            ["--hf-token", "[redacted]"],
            "7",
        )
        assert metadata["git"]["remote"] == "https://example.invalid/repository"


def test_a_token_that_is_a_word_is_kept(program, server):
    source = """
        with SummaryWriter("logs") as writer:
            writer.add_hparams(dict(zip(sys.argv[1::2], sys.argv[2::2])), {})
            writer.add_scalar("loss", 1.0, 1), writer.add_text("caption", "mossy-owl sculpture", 1)
    """
    given = {
        "--initializer_token": "sculpture",
        "--placeholder_token": "mossy-owl",
        "--data_dir": "data/sculpture",
    }
    program(source, *(word for pair in given.items() for word in pair)).ends()
    assert server.run.config == {name.strip("-"): value for name, value in given.items()}
    assert server.run.rows[0]["caption"] == "mossy-owl sculpture"
    assert not any(b"redacted" in path.read_bytes() for path in Path("logs").rglob("*tfevents*"))

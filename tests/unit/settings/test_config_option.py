"""`tbshim run --config`, as people type it and save its files."""

import os
from pathlib import Path

import pytest

from tbshim._settings import defaults


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def read(*options):
        defaults.export_config_options(options)
        return defaults.inherited_config()

    return read


def test_typed_values(read):
    typed = {"1e-3": 0.001, " 8 ": 8, "TRUE": True, "null": None, "[0.9, 1e3]": [0.9, 1000.0]}
    typed |= {"'1.10'": "1.10"}
    typed |= {text: text for text in ("", "a=b", "é #1", "010", "1:30", "1,2", "12e3456", "no")}
    for text, value in typed.items():
        assert repr(read(f"x ={text}")) == repr({"x": value})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "lr: 1e-3\nnote: é\nadam:\n  eps: 1.0e8\n"),
        ("lr=1.JSON", '{\n\t"lr": 1e-3, "note": "é",\n\t"adam": {"eps": 1.0e8}\n}\n'),
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_files_and_later_ones_win(name, text, encoding, newline, read):
    Path(name).write_text(text, encoding, newline=newline)
    config = read("lr=5", "adam.beta=0.5", name, "adam.beta=0.9")
    assert config == {"lr": 0.001, "note": "é", "adam": {"eps": 1e8, "beta": 0.9}}


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "- 1", "has no names and values"),
        ("a.yaml", "a: 1\nb: c: d", r"not valid YAML \(line 2\)"),
        ("a.json", '{\n"a": ', r"not valid JSON \(line 2\)"),
        pytest.param("a.json", f'{{"a": "{"x" * 100_000}"}}', "larger than 100 kB", id="long"),
        pytest.param("a.yaml", ALIASES, "larger than 100 kB", id="aliases"),
    ],
)
def test_a_bad_file_is_refused(name, text, message, read):
    Path(name).write_text(text)
    with pytest.raises(ValueError, match=message):
        read(name)


def test_a_value_without_a_key_is_refused(read):
    with pytest.raises(ValueError, match="lacks a name"):
        read("=1")

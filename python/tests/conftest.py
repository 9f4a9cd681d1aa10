import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DSCONFORM_PYTHON", sys.executable)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def dsconform(*arguments):
    command = [os.environ.get("DSCONFORM", "dsconform"), *arguments, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)


def starter(op, language="python", edits=(), keys=""):
    """Writes what `dsconform new` does, with each (old, new) of `edits` made in its source, and gives its file."""
    manifest, source = map(Path, dsconform("new", op, "--language", language)["files"])
    text = source.read_text()
    for old, new in edits:
        assert old in text, old
        text = text.replace(old, new)
    source.write_text(text)
    manifest.write_text(f"{manifest.read_text()}\n{keys}")
    return manifest


def written(op, key, source, keys=""):
    Path("own.py").write_text(source)
    Path("own.toml").write_text(f'op = "{op}"\n{key} = "own.py:run"\n{keys}')
    return "own.toml"

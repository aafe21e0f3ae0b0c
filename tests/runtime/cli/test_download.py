"""Getting weights: `antiphon download`, the hub's cache, and the causes of failure. The hub is a local one."""

import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from hub import hub
from minicpm_files import write_checkpoint

import antiphon
from antiphon.model_defs.loading.checkpoint import Checkpoint

NAME = "openbmb/MiniCPM-o-4_5"


def python(*arguments, **variables):
    environment = os.environ | {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_XET": "1"} | variables
    return subprocess.run([sys.executable, "-P", *arguments], env=environment, capture_output=True, text=True)


def test_download_fetches_only_what_a_run_needs_and_a_sharded_checkpoint_then_runs_offline(tmp_path):
    folder = write_checkpoint(tmp_path / "repository")
    needed = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    (folder / "demo.mp4").write_text("not needed")
    cache = {"HF_HUB_CACHE": str(tmp_path / "cache")}
    with hub({NAME: folder}) as server:
        done = python("-m", "antiphon", "download", "--model", "minicpm-o", "--json", HF_ENDPOINT=server.url, **cache)
    assert done.returncode == 0, done.stderr
    assert sorted(server.fetched) == needed
    assert len(json.loads(done.stdout)["files"]) == len(needed)

    for marks in (tmp_path / "cache").rglob(".no_exist"):  # as `hf download` leaves a cache
        shutil.rmtree(marks)
    code = """import antiphon
with antiphon.Runtime("minicpm-o", device="cpu", limits=antiphon.Limits(reply_tokens=3)) as runtime:
    session = runtime.open(text="Hi")
    session.send(None)
    print(any(isinstance(event, antiphon.Audio) for event in session))"""
    offline = cache | {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": server.url}
    assert (done := python("-c", code, **offline)).stdout == "True\n", done.stderr
    next((tmp_path / "cache").rglob("model-00002*")).unlink()
    assert "model-00002-of-00002.safetensors is not cached" in (said := python("-c", code, **offline).stderr)
    assert "antiphon download" in said


def test_each_failure_of_the_hub_names_its_cause_and_a_revision_can_be_pinned(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    code = """from antiphon import WeightsError
from antiphon.model_defs.loading.checkpoint import Checkpoint
for source, name in [("a/b@503e754", "config.json"), ("a/b", "flow.pt"), ("a/c", "flow.pt"), ("a/b@v9", "flow.pt")]:
    try:
        print(Checkpoint(source).file(name).parent.name[:7])
    except WeightsError as error:
        print(error)"""
    with hub({"a/b": tmp_path}) as server:
        lines = python("-c", code, HF_ENDPOINT=server.url, HF_HUB_CACHE=str(tmp_path / "cache")).stdout.splitlines()
    assert lines[:2] == ["503e754", "a/b has no flow.pt"]
    assert "no such repository" in lines[2]
    assert lines[3] == "a/b has no revision 'v9'"


def test_an_error_with_no_message_and_a_file_in_place_of_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with (
        mock.patch("huggingface_hub.hf_hub_download", side_effect=TimeoutError),
        pytest.raises(antiphon.WeightsError, match="TimeoutError"),
    ):
        Checkpoint("a/b").file("config.json")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for name, cause in (("models/q8.gguf", "GGUF"), ("models/model.safetensors", "give the checkpoint's folder")):
        (tmp_path / name).touch()
        with pytest.raises(antiphon.WeightsError, match=cause):
            Checkpoint(name)

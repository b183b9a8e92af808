import json
import subprocess

import torch

from energy_tracking.record.provenance import environment


def git(*arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_the_commit_is_recorded_and_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "hunter2")
    (tmp_path / "train.py").write_text("1")
    git("init"), git("add", "."), git("commit", "-m", "Start"), git("tag", "-am", "Release", "v1")
    git("remote", "add", "origin", "https://user:hunter2@example.invalid/repository.git")
    (tmp_path / "train.py").write_text("2")
    described = environment.describe()
    assert described["settings"]["git"] == git("rev-parse", "HEAD")[:12] + "-dirty"
    assert "hunter2" not in json.dumps(described)


def test_torch_settings_are_read_when_asked_for():
    torch.manual_seed(1234)
    described = environment.describe()
    assert described["software"]["torch"] == torch.__version__
    assert described["settings"].items() >= {"seed": 1234, "precision": "float32", "deterministic": False}.items()

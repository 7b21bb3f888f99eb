"""A scratch repository for the research loop, and a faster kernel to commit."""

import shutil
import subprocess
from pathlib import Path

KERNEL = Path("research/cpu/attention.py")
FAST = """
import numpy as np

def decode_attention(q, k, v):
    scores = q.reshape(len(k), -1, q.shape[-1]) @ k.transpose(0, 2, 1) / q.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return (weights @ v / weights.sum(axis=-1, keepdims=True)).reshape(q.shape)
"""


def git(*args):
    return subprocess.check_output(["git", *args], text=True).strip()


def commit(text, message="Try"):
    KERNEL.write_text(text)
    git("commit", "-qam", message)
    return git("rev-parse", "HEAD")


def make_repository(tmp_path, monkeypatch):
    source = Path(__file__).parents[2] / "research"
    shutil.copytree(source, tmp_path / "research", ignore=shutil.ignore_patterns("__pycache__", "runs"))
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "tester")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "tester@example.com")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    git("init", "-q", "--initial-branch=main")
    git("add", "research")
    git("commit", "-qm", "Start")

"""Hugging Face repositories in the cache. What is fetched once is never fetched, or changed, again."""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from seatrial.base import paths
from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.base.files import content_hash, write_json
from seatrial.base.memory_cap import is_out_of_memory
from seatrial.base.secrets import secret

OTHER_FORMATS = (".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite", ".gguf")
OTHER_FOLDERS = ("onnx", "openvino", "coreml", "original", "metal")
PICKLED_WEIGHTS = re.compile(r"(pytorch_model|consolidated|training_args).*\.(bin|pth?)")
SPLIT_PART = re.compile(r"-\d{5}-of-\d{5}\.gguf$")


def fetched_snapshot(repo: str, revision: str | None) -> Path | None:
    """Return the checkpoint's folder, if all of it is here. This makes no request and loads no hub library."""
    with suppress(OSError, ValueError, KeyError):
        receipt = json.loads(_receipt(repo, revision).read_text())
        folder: Path = paths.hub() / receipt["folder"]
        if all((folder / name).exists() for name in receipt["files"]):
            return folder
    return None


def fetch_snapshot(repo: str, revision: str | None) -> Path:
    if folder := fetched_snapshot(repo, revision):
        return folder
    names = checkpoint_files(list_files(repo, revision))
    folder = download(repo, revision, names)
    write_json(_receipt(repo, revision), {"version": 1, "folder": folder.relative_to(paths.hub()), "files": names})
    return folder


def list_files(repo: str, revision: str | None) -> list[str]:
    with _explained(repo):
        from huggingface_hub import model_info

        info = model_info(repo, revision=revision, token=secret("HF_TOKEN") or None, timeout=30)
    return [sibling.rfilename for sibling in info.siblings or []]


def download(repo: str, revision: str | None, names: list[str]) -> Path:
    with _explained(repo):
        from huggingface_hub import snapshot_download

        folder = snapshot_download(
            repo,
            revision=revision,
            allow_patterns=[glob.escape(name) for name in names],
            cache_dir=paths.hub(),
            token=secret("HF_TOKEN") or None,
            max_workers=4,
        )
    # Offline, the library hands back whatever part of a snapshot it has.
    if missing := [name for name in names if not (Path(folder) / name).exists()]:
        raise CouldNotRun(f"Cannot fetch {missing[0]} of {repo}. Check the network and retry.")
    return paths.hub() / Path(folder).relative_to(paths.hub().resolve())


def checkpoint_files(names: list[str]) -> list[str]:
    """Return a repository's files, without the copies of its weights in formats that no engine loads."""
    has_safetensors = any(name.endswith(".safetensors") for name in names)
    return [
        name
        for name in names
        if not name.endswith(OTHER_FORMATS)
        and PurePosixPath(name).parts[0] not in OTHER_FOLDERS
        and not (has_safetensors and PICKLED_WEIGHTS.fullmatch(name))
    ]


def gguf_files(repo: str, names: list[str], quantization: str | None, named: str | None) -> list[str]:
    """Return the one model of a GGUF repository that a lane means: a file, or all parts of a split one."""
    models = [name for name in names if name.endswith(".gguf") and "mmproj" not in name.lower()]
    firsts = [name for name in models if not SPLIT_PART.search(name) or "-00001-of-" in name]
    if named:
        chosen = [name for name in firsts if name == named]
    elif quantization:
        ending = re.compile(rf"(^|[-._/]){re.escape(quantization)}\.gguf$", re.IGNORECASE)
        chosen = [name for name in firsts if ending.search(name)]
    else:
        chosen = [name for name in firsts if not SPLIT_PART.search(name)] if len(firsts) == 1 else []
    if len(chosen) != 1:
        raise BadInput(f"Set the lane's `gguf_file` to one of the models in {repo}: {', '.join(firsts[:30])}.")
    stem = SPLIT_PART.sub("", chosen[0])
    return sorted(name for name in models if SPLIT_PART.sub("", name) == stem)


def _receipt(repo: str, revision: str | None) -> Path:
    return paths.cache() / "fetched" / f"{content_hash([repo, revision])}.json"


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's errors come from several libraries, which change between its versions
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        remedy = "Check its name, the network and the disk. A gated model needs HF_TOKEN."
        remedy = "Memory ran out. Free some, and retry." if is_out_of_memory(error) else remedy
        raise CouldNotRun(f"Cannot fetch {repo}: {cause:.200}\n{remedy}") from None

"""Hugging Face repositories in the cache. What is fetched once is never fetched, or changed, again."""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from seatrial.base import paths
from seatrial.base.errors import BadInput, CouldNotRun, first_line
from seatrial.base.files import content_hash, write_json
from seatrial.base.memory_cap import is_out_of_memory
from seatrial.models.hub_lookup import file_sizes, hub_token

LISTING_TIMEOUT_S = 30
OTHER_FORMATS = (".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite", ".gguf")
OTHER_FOLDERS = ("onnx", "openvino", "coreml", "original", "metal")
PICKLED_WEIGHTS = re.compile(r"(pytorch_model|consolidated|training_args).*\.(bin|pth?)")
CONSOLIDATED = re.compile(r"consolidated[^/]*\.safetensors(\.index\.json)?")
SHARDS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
SPLIT_PART = re.compile(r"-\d{5}-of-\d{5}\.gguf$")


def fetched_snapshot(repo: str, revision: str | None, *, consolidated: bool = False) -> Path | None:
    """Return the checkpoint's folder, if all of it is here. This makes no request and loads no hub library."""
    folder, names = _read_receipt(repo, revision)
    needed = checkpoint_files(names, consolidated=consolidated)
    return folder if folder and all((folder / name).exists() for name in needed) else None


def fetch_snapshot(repo: str, revision: str | None, *, consolidated: bool = False) -> Path:
    if folder := fetched_snapshot(repo, revision, consolidated=consolidated):
        return folder
    earlier, _ = _read_receipt(repo, revision)
    commit = earlier.name if earlier and earlier.exists() else revision  # the other copy of the same weights
    names = list_files(repo, commit)
    folder = download(repo, commit, checkpoint_files(names, consolidated=consolidated))
    both = dict.fromkeys([*checkpoint_files(names), *checkpoint_files(names, consolidated=True)])
    write_json(_receipt(repo, revision), {"version": 1, "folder": folder.relative_to(paths.hub()), "files": [*both]})
    return folder


def snapshot_folder(repo: str, commit: str) -> Path:
    return paths.hub() / f"models--{repo.replace('/', '--')}" / "snapshots" / commit


def list_files(repo: str, revision: str | None) -> list[str]:
    with _explained(repo):
        return list(file_sizes(repo, revision, LISTING_TIMEOUT_S))


def download(repo: str, revision: str | None, names: list[str]) -> Path:
    """Fetch all files from the commit that the first comes from. A mirror may describe one that it does not hold."""
    if not names:
        raise CouldNotRun(f"{repo} holds no files of a checkpoint.")
    with _explained(repo):
        from huggingface_hub import hf_hub_download, snapshot_download

        token = hub_token()
        first = hf_hub_download(repo, names[0], revision=revision, cache_dir=paths.hub(), token=token)
        folder = snapshot_download(
            repo,
            revision=Path(first).parents[names[0].count("/")].name,
            allow_patterns=[glob.escape(name) for name in names],
            cache_dir=paths.hub(),
            token=token,
            max_workers=4,
        )
    # Offline, the library hands back whatever part of a snapshot it has.
    if missing := [name for name in names if not (Path(folder) / name).exists()]:
        raise CouldNotRun(f"Cannot fetch {missing[0]} of {repo}. Check the network and retry.")
    return paths.hub() / Path(folder).relative_to(paths.hub().resolve())


def checkpoint_files(names: list[str], *, consolidated: bool = False) -> list[str]:
    """Return a repository's files with one copy of its weights.

    Mistral publishes its own format beside the usual shards. `consolidated` chooses that one.
    """
    has_safetensors = any(name.endswith(".safetensors") for name in names)
    own, shards = ([name for name in names if form.fullmatch(name)] for form in (CONSOLIDATED, SHARDS))
    left_out = set(shards if consolidated and "params.json" in names else own) if own and shards else set()
    return [
        name
        for name in names
        if name not in left_out
        and not name.endswith(OTHER_FORMATS)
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
    parts = [str(part) for part in gguf_parts(Path(chosen[0]))]
    if missing := [part for part in parts if part not in models]:
        raise BadInput(f"{repo} lacks {missing[0]}, which is a part of {chosen[0]}. Choose another `gguf_file`.")
    return parts


def gguf_parts(first: Path) -> list[Path]:
    """Return every part that a GGUF file's name calls for, whether or not it exists."""
    if not (split := SPLIT_PART.search(first.name)) or not (count := int(split[0][-10:-5])):
        return [first]
    stem = first.name[: split.start()]
    return [first.with_name(f"{stem}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]


def _read_receipt(repo: str, revision: str | None) -> tuple[Path | None, list[str]]:
    with suppress(OSError, ValueError, KeyError):
        receipt = json.loads(_receipt(repo, revision).read_text())
        return paths.hub() / receipt["folder"], receipt["files"]
    return None, []


def _receipt(repo: str, revision: str | None) -> Path:
    return paths.cache() / "fetched" / f"{content_hash([repo, revision])}.json"


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's errors come from several libraries, which change between its versions
        remedy = "Check its name, the network and the disk. A gated model needs HF_TOKEN."
        remedy = "Memory ran out. Free some, and retry." if is_out_of_memory(error) else remedy
        raise CouldNotRun(f"Cannot fetch {repo}: {first_line(error):.200}\n{remedy}") from None

"""Reading a Hugging Face repository's file sizes and small files, without downloading its weights."""

from __future__ import annotations

import functools
import json
import os
import threading
from collections.abc import Iterable
from concurrent import futures
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from seatrial.base.errors import CouldNotRun
from seatrial.base.files import MIB
from seatrial.base.secrets import secret

if TYPE_CHECKING:
    import requests

TIMEOUT_S = 10
MAX_JSON_BYTES = 64 * MIB
REFUSED = "Check its name and its revision. A gated or private model needs HF_TOKEN."

_unreachable: set[str | None] = set()  # endpoints, so that a dead network costs one timeout and not one for each model


class HubRefused(CouldNotRun):
    """The hub answered that the repository does not exist, or is not open to this token."""


@dataclass(frozen=True, eq=False)
class HubRepository:
    name: str
    revision: str | None
    commit: str | None  # as the hub describes it. A mirror may hold another, so files are read by `revision`
    sizes: dict[str, int]  # by file
    endpoint: str | None

    def total_bytes(self, names: Iterable[str]) -> int:
        return sum(self.sizes[name] for name in names)

    def read(self, name: str, most: int) -> bytes:
        """Return the start of a file."""
        return _read_start(self._url(name), self.name, most)

    def read_json(self, name: str) -> dict[str, Any] | list[Any]:
        try:
            value = json.loads(self.read(name, MAX_JSON_BYTES))
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict | list):
            raise CouldNotRun(f"{name} of {self.name} is not valid JSON")
        return value

    def _url(self, name: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.name, name, revision=self.revision, endpoint=self.endpoint)


def hub_token() -> str | None:
    return secret("HF_TOKEN") or secret("HUGGING_FACE_HUB_TOKEN") or None  # vLLM's docs use the older name


def look_up(repo: str, revision: str | None) -> HubRepository:
    """List a repository. Raise CouldNotRun with a few words on why not, or HubRefused if a download would fail too."""
    if (endpoint := os.environ.get("HF_ENDPOINT")) in _unreachable:
        raise CouldNotRun("the hub cannot be reached")
    found = _look_up(repo, revision, endpoint)
    if isinstance(found, CouldNotRun):
        raise found
    return found


def file_sizes(repo: str, revision: str | None, timeout_s: float) -> dict[str, int]:
    """List the files that can be fetched. A mirror's description of a model may name others."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    api = HfApi(os.environ.get("HF_ENDPOINT"), token=hub_token())
    tree = api.list_repo_tree(repo, revision=revision, recursive=True)
    sizes: futures.Future[dict[str, int]] = futures.Future()

    def read_tree() -> None:
        try:
            sizes.set_result({entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)})
        except Exception as error:
            sizes.set_exception(error)

    # The library's listing has no timeout, and an executor would wait for its stuck thread when Python exits.
    threading.Thread(target=read_tree, daemon=True).start()
    if futures.wait([sizes], timeout_s).not_done:
        raise CouldNotRun(f"the hub did not list its files in {timeout_s:g} s")
    return sizes.result()


@functools.cache
def _look_up(repo: str, revision: str | None, endpoint: str | None) -> HubRepository | CouldNotRun:
    from huggingface_hub import HfApi, errors

    try:
        api = HfApi(endpoint, token=hub_token())
        info = api.model_info(repo, revision=revision, timeout=TIMEOUT_S)
        sizes = file_sizes(repo, revision, TIMEOUT_S)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        return HubRefused(f"the hub does not give out {repo}. {REFUSED}")
    except errors.HFValidationError:
        return HubRefused(f"{repo} is not a valid name for a repository. Write it as ORG/NAME.")
    except errors.HfHubHTTPError as error:
        return CouldNotRun(f"the hub answered {error.response.status_code}")
    except Exception:  # the hub's errors come from several libraries, which change between its versions
        _unreachable.add(endpoint)
        return CouldNotRun("the hub cannot be reached")
    return HubRepository(repo, revision, info.sha or revision, sizes, endpoint)


@functools.lru_cache(maxsize=32)
def _read_start(url: str, repo: str, most: int) -> bytes:
    import requests

    data = bytearray()
    with _get(url, repo, Range=f"bytes=0-{most - 1}") as response:
        try:
            for block in response.iter_content(MIB):
                data += block
                if len(data) >= most:  # a mirror may ignore the range
                    break
        except requests.RequestException:
            raise CouldNotRun("the hub's answer broke off") from None
    return bytes(data[:most])


def _get(url: str, repo: str, **headers: str) -> requests.Response:
    import requests
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers |= {**build_hf_headers(token=hub_token()), "Accept-Encoding": "identity"}
    try:
        response = requests.get(url, headers=headers, timeout=TIMEOUT_S, stream=True)
    except requests.RequestException:
        raise CouldNotRun("the hub cannot be reached") from None
    if not response.ok:
        response.close()
        if response.headers.get("X-Error-Code") == "GatedRepo":
            raise HubRefused(f"{repo} is gated. Accept its terms on the hub, and set HF_TOKEN.")
        raise CouldNotRun(f"the hub answered {response.status_code}")
    return response

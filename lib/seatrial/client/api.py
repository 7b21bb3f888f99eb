"""Untimed requests to an OpenAI-compatible server: a lane, the gateway, or anyone's."""

import re
import ssl
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import requests

from seatrial.base.errors import BadInput, CouldNotRun, suggest
from seatrial.base.secrets import API_KEY, api_key
from seatrial.spec.task_kinds import is_chat

CONNECT_TIMEOUT_S = 10


class Refused(CouldNotRun):
    """The server answered, with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class ServedModel:
    id: str
    root: str | None  # the model behind a lane's name
    engine: str | None
    task: str | None
    context: int | None
    ready: bool


class Server:
    def __init__(self, url: str) -> None:
        self.root = root_url(url)

    def get(self, path: str, timeout_s: float = 30) -> Any:
        return self._json(send("GET", self.root + path, None, timeout_s))

    def post(self, path: str, body: dict[str, Any], timeout_s: float = 7200) -> Any:
        return self._json(send("POST", self.root + path, body, timeout_s))

    def models(self) -> list[ServedModel]:
        try:
            entries = self.get("/v1/models")["data"]
            by_id = {entry["id"]: entry for entry in entries}
            return [_served(entry, by_id.get(entry.get("parent"), entry)) for entry in entries]
        except (KeyError, TypeError, AttributeError):
            raise CouldNotRun(f"{self.root}/v1/models is not an OpenAI model list. Check the URL.") from None

    def chat_model(self, name: str = "") -> ServedModel:
        """Return the named model, or else the only one that chats."""
        models = self.models()
        if name:
            if matches := [m for m in models if m.id == name] or [m for m in models if m.root == name]:
                return matches[0]
            raise BadInput(f"{self.root} serves no model {name!r}. {suggest(name, [m.id for m in models])}")
        chats = [model for model in models if is_chat(model.task)]
        # vLLM lists one model under each of its names.
        if len({model.id if model.task else model.root or model.id for model in chats}) != 1:
            names = ", ".join(model.id for model in chats) or "none"
            raise BadInput(f"{self.root} does not have exactly one chat model ({names}). Pass --model.")
        return chats[0]

    def _json(self, response: requests.Response) -> Any:
        try:
            return response.json()
        except ValueError:
            raise Refused(f"{response.url} did not answer with JSON.", response.status_code) from None


def root_url(url: str) -> str:
    """Return the URL without `/v1`, which users may give or leave out."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.query or " " in url.strip():
        raise BadInput("--url is not a server's address. Write it like http://127.0.0.1:8001.")
    if parts.username:
        raise BadInput(f"--url must not hold a password. The key comes from {API_KEY}.")
    path = re.sub("/v1(/chat/completions|/completions|/models)?$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path}"


def send(method: str, url: str, body: dict[str, Any] | None, timeout_s: float) -> requests.Response:
    headers = {"Authorization": f"Bearer {key}"} if (key := api_key()) else {}
    try:
        with _session() as session:
            timeout = (CONNECT_TIMEOUT_S, timeout_s)
            response = session.request(method, url, json=body, headers=headers, timeout=timeout)
    except (requests.exceptions.InvalidSchema, requests.exceptions.MissingSchema):
        raise BadInput(f"{url!r} is not a URL. Start it with http:// or https://.") from None
    except requests.RequestException as error:
        raise CouldNotRun(f"No answer from {url}: {_cause(error)}.") from None
    if not response.ok:
        raise Refused(f"{url} answered {error_text(response.status_code, response.text)}", response.status_code)
    return response


def is_healthy(url: str) -> bool:
    try:
        with _session() as session:
            return session.get(url, timeout=5).status_code == 200
    except requests.RequestException:
        return False


def error_text(status: int, body: str) -> str:
    remedy = f" Set {API_KEY} to the server's key." if status == 401 else ""
    return f"{status}: {' '.join(body.split()):.300}{remedy}"


def _session() -> requests.Session:
    session = requests.Session()
    session.trust_env = False  # a proxy must not stand between a probe and the server that it judges
    session.verify = ssl.get_default_verify_paths().cafile or True
    return session


def _cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or str(error)


def _served(entry: dict[str, Any], base: dict[str, Any]) -> ServedModel:
    """Read one entry of the model list. vLLM lists an adapter without a context, so its base's is used."""
    return ServedModel(
        id=str(entry["id"]),
        root=entry.get("root"),
        engine=entry.get("owned_by"),
        task=entry.get("task"),
        context=base.get("max_model_len") or (entry.get("meta") or {}).get("n_ctx"),
        ready=entry.get("ready", True),
    )

"""Untimed requests to an OpenAI-compatible server: a lane, the gateway, or anyone's."""

import json
import re
import ssl
import sys
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import requests

from seatrial.base.errors import BadInput, CouldNotRun, quoted, suggest
from seatrial.base.secrets import API_KEY
from seatrial.base.tunnel import reachable
from seatrial.client.access import key_for
from seatrial.client.local import Silent as Silent
from seatrial.client.local import is_healthy as is_healthy
from seatrial.spec.replicas import MAX_REPLICAS
from seatrial.spec.task_kinds import ANSWER_TIMEOUT_S, is_chat

CONNECT_TIMEOUT_S = 10
VERSION_SUFFIX = re.compile(r"(-20\d\d-?\d\d-?\d\d|:latest)$")  # a server may add it to the name that was asked for
NO_ANSWER = "the lane did not answer"
MAX_COUNT = 2**53  # of tokens. A float holds no more exactly
# A request gets one answer timeout, and one more for each of these. At 120 s, that is 4 tokens a second in and 1 out.
BYTES_PER_TIMEOUT, TOKENS_PER_TIMEOUT = 2000, 128


class Refused(CouldNotRun):
    """The server answered, with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class BadReply(Refused):
    """The server answered 200, with something that no client could use."""

    def __init__(self, message: str) -> None:
        super().__init__(message, 200)

    @classmethod
    def form(cls, problem: str) -> "BadReply":
        return cls(f"the reply is not in the OpenAI form ({problem})")


@dataclass(frozen=True)
class ServedModel:
    id: str
    root: str | None  # the model behind a lane's name
    engine: str | None
    task: str | None
    context: int | None
    ready: bool
    aliases: tuple[str, ...] = ()  # the other names that the server lists for the same model
    is_asleep: bool = False  # a gateway's lane on demand, which is ready for a request and does not run yet
    replicas: int = 1  # behind a gateway's lane

    @property
    def repository(self) -> str | None:
        """The repository behind the name, if the server reports one and not a path."""
        return self.root if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.root or "") else None

    def mismatch(self, reported: str | None) -> str | None:
        """Say so if a reply names another model than this one."""
        names = {name.casefold() for name in (self.id, self.root, *self.aliases) if name}
        if not reported or names & {reported.casefold(), VERSION_SUFFIX.sub("", reported.casefold())}:
            return None
        return f"the reply came from the model {quoted(reported, 80)}, not from {self.id!r}"


class Server:
    def __init__(
        self, url: str, answer_timeout_s: float = ANSWER_TIMEOUT_S, chat_options: dict[str, Any] | None = None
    ) -> None:
        self.root, self.answer_timeout_s = root_url(url), answer_timeout_s
        self.chat_options = chat_options or {}  # for the body of each chat request

    def get(self, path: str, timeout_s: float = 30) -> Any:
        return self._json(send("GET", self.root + path, None, timeout_s))

    def post(self, path: str, body: dict[str, Any], timeout_s: float = 7200) -> Any:
        return self._json(send("POST", self.root + path, body, timeout_s))

    def ask(self, path: str, body: dict[str, Any], decode_s: float = 0) -> Any:
        """Post a check's request. Its timeout grows with its size, and by the time that its reply takes to decode."""
        timeout_s = self.answer_timeout_s * (1 + len(json.dumps(body)) // BYTES_PER_TIMEOUT) + decode_s
        try:
            return self.post(path, body, timeout_s)
        except Silent:
            raise Silent(no_answer(timeout_s)) from None

    def models(self) -> list[ServedModel]:
        listed = self.get("/v1/models")
        entries = listed.get("data") if isinstance(listed, dict) else None
        if not (isinstance(entries, list) and all(map(_is_model_entry, entries))):
            raise CouldNotRun(f"{self.root}/v1/models is not an OpenAI model list. Check the URL.")
        entries = [entry for entry in entries if not entry.get("alias_of")]  # a gateway's lane lists them too
        by_id = {entry["id"]: entry for entry in entries}
        return [_served(entry, by_id.get(entry.get("parent")) or entry, entries) for entry in entries]

    def chat_model(self, name: str = "") -> ServedModel:
        """Return the named model, or else the only one that chats."""
        models = self.models()
        if name:
            by_alias, by_root = [m for m in models if name in m.aliases], [m for m in models if m.root == name]
            if matches := [m for m in models if m.id == name] or (by_root if len(by_alias) != 1 else by_alias):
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
        except (ValueError, RecursionError):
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
    if "@" in parts.netloc:
        raise BadInput(f"--url must not hold a password. The key comes from {API_KEY}.")
    path = re.sub("/v1(/chat/completions|/completions|/models)?$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path}"


def send(method: str, url: str, body: dict[str, Any] | None, timeout_s: float) -> requests.Response:
    headers = {"Authorization": f"Bearer {key}"} if (key := key_for(url)) else {}
    earlier = sys.exc_info()[1]  # a restore runs while its run's error is being handled
    try:
        with _session() as session:
            timeout = (CONNECT_TIMEOUT_S, timeout_s)
            response = session.request(method, reachable(url), json=body, headers=headers, timeout=timeout)
    except (requests.exceptions.InvalidSchema, requests.exceptions.MissingSchema):
        raise BadInput(f"{url!r} is not a URL. Start it with http:// or https://.") from None
    except requests.RequestException as error:
        cause = _first_cause(error, earlier)
        is_silent = isinstance(cause, TimeoutError) and not isinstance(error, requests.ConnectTimeout)
        message = f"No answer from {url}: {getattr(cause, 'strerror', None) or cause}."
        raise (Silent if is_silent else CouldNotRun)(message) from None
    if not response.ok:
        raise Refused(f"{url} answered {error_text(response.status_code, response.text)}", response.status_code)
    return response


def error_text(status: int, body: str) -> str:
    remedy = f" Set {API_KEY} to the server's key." if status == 401 else ""
    return f"{status}: {' '.join(body.split()):.300}{remedy}"


def no_answer(timeout_s: float) -> str:
    return f"{NO_ANSWER} in {timeout_s:.0f} s. If it is only slow or busy, raise its answer_timeout_s"


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value <= MAX_COUNT


def _session() -> requests.Session:
    session = requests.Session()
    session.trust_env = False  # a proxy must not stand between a probe and the server that it judges
    session.verify = ssl.get_default_verify_paths().cafile or True
    return session


def _first_cause(error: BaseException, earlier: BaseException | None) -> BaseException:
    while (inner := error.__cause__ or error.__context__) and inner is not earlier:
        error = inner
    return error


def _is_model_entry(entry: Any) -> bool:
    if not (isinstance(entry, dict) and isinstance(entry.get("id"), str | int)):
        return False
    has_texts = all(isinstance(entry.get(key), str | None) for key in ("root", "owned_by", "task", "parent"))
    return has_texts and isinstance(entry.get("meta") or {}, dict)


def _served(entry: dict[str, Any], base: dict[str, Any], entries: list[dict[str, Any]]) -> ServedModel:
    """Read one entry of the model list. vLLM lists an adapter without a context, so its base's is used."""
    context, root = base.get("max_model_len") or (entry.get("meta") or {}).get("n_ctx"), entry.get("root")
    # A gateway's lanes have a task. Two of them on one model are still two engines.
    twins = [other for other in entries if root and other.get("root") == root and not other.get("task")]
    own = entry["aliases"] if entry.get("task") and isinstance(entry.get("aliases"), list) else []
    return ServedModel(
        id=str(entry["id"]),
        root=root,
        engine=entry.get("owned_by"),
        task=entry.get("task"),
        context=context if is_count(context) else None,
        ready=entry.get("ready", True),
        aliases=(*(str(other["id"]) for other in twins if other is not entry), *map(str, own)),
        is_asleep=entry.get("state") in ("asleep", "booting") and entry.get("ready") is True,
        replicas=entry["replicas"] if entry.get("task") and entry.get("replicas") in range(2, MAX_REPLICAS + 1) else 1,
    )

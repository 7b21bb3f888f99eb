"""A Hugging Face hub on loopback. A file is its bytes, or a size for one that must never be downloaded."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.support.threaded_http import QuietHandler, serving_in_thread

COMMIT = "c0ffee" + "0" * 34
NEWER_COMMIT = "decade" + "0" * 34


class Handler(QuietHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)(/tree)?.*", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.+)", path)
        repo = (api or file or [None, ""])[1]
        if repo not in hub.repositories:
            return self.reply(404, b"{}", X_Error_Code="RepoNotFound")
        if NEWER_COMMIT in path:
            return self.reply(404, b"")
        files = hub.repositories[repo]
        sizes = {name: body if isinstance(body, int) else len(body) for name, body in files.items()}
        if api and api[2]:
            hub.may_list.wait()
            tree = [{"type": "file", "path": name, "size": sizes[name], "oid": etag(files[name])} for name in files]
            return self.reply(200, json.dumps(tree).encode())
        if api:
            commit, names = (NEWER_COMMIT, ["added.json", *files]) if hub.is_lagging_mirror else (COMMIT, files)
            listed = [{"rfilename": name} for name in names]
            return self.reply(200, json.dumps({"id": repo, "sha": commit, "siblings": listed}).encode())
        if repo in hub.gated:
            return self.reply(401, b"{}", X_Error_Code="GatedRepo")
        if self.command == "GET":
            hub.downloads.append(f"{repo}/{file[2]}")
        body = files[file[2]]
        headers = {"X_Repo_Commit": COMMIT, "ETag": f'"{etag(body)}"', "Content_Length": sizes[file[2]]}
        return self.reply(200, b"" if isinstance(body, int) else body, **headers)

    do_HEAD = do_GET


def etag(body):
    return hashlib.sha1(repr(body).encode()).hexdigest()


class FakeHub(ThreadingHTTPServer):
    def __init__(self, address, handler):
        super().__init__(address, handler)
        self.repositories, self.downloads, self.gated = {}, [], set()
        self.is_lagging_mirror = False  # describes a commit whose files it does not hold
        self.may_list = threading.Event()  # cleared, a listing of files stalls
        self.may_list.set()

    def add(self, repo, files):
        is_json = (dict, list)
        self.repositories[repo] = {
            name: json.dumps(body).encode() if isinstance(body, is_json) else body for name, body in files.items()
        }


@contextmanager
def fake_hub(address="127.0.0.1"):
    with serving_in_thread(Handler, address, FakeHub) as hub:
        yield hub
        hub.may_list.set()

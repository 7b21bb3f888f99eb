"""A Hugging Face hub on loopback. A file is its bytes, or a size for one that must never be downloaded."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
NEWER_COMMIT = "decade" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)(/tree)?.*", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.+)", path)
        repo = (api or file or [None, ""])[1]
        if repo not in hub.repositories:
            return self.answer(404, b"{}", **{"X-Error-Code": "RepoNotFound"})
        if NEWER_COMMIT in path:
            return self.answer(404, b"")
        files = hub.repositories[repo]
        sizes = {name: body if isinstance(body, int) else len(body) for name, body in files.items()}
        if api and api[2]:
            hub.may_list.wait()
            tree = [{"type": "file", "path": name, "size": sizes[name], "oid": etag(files[name])} for name in files]
            return self.answer(200, json.dumps(tree).encode())
        if api:
            commit, names = (NEWER_COMMIT, ["added.json", *files]) if hub.is_lagging_mirror else (COMMIT, files)
            listed = [{"rfilename": name} for name in names]
            return self.answer(200, json.dumps({"id": repo, "sha": commit, "siblings": listed}).encode())
        if repo in hub.gated:
            return self.answer(401, b"{}", **{"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            hub.downloads.append(f"{repo}/{file[2]}")
        body = files[file[2]]
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{etag(body)}"', "Content-Length": str(sizes[file[2]])}
        return self.answer(200, b"" if isinstance(body, int) else body, **headers)

    do_HEAD = do_GET

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": str(len(body))} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def etag(body):
    return hashlib.sha1(repr(body).encode()).hexdigest()


class FakeHub(ThreadingHTTPServer):
    def __init__(self, address):
        super().__init__((address, 0), Handler)
        self.url = f"http://{address}:{self.server_port}"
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
    with FakeHub(address) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.may_list.set()
        hub.shutdown()

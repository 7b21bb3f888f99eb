"""What the fetch Job runs, on the volume. Its source is the Job's command, so it uses the standard library alone.

    fill ORDER              put each model of the order on the volume, and the gateway's packages
    put PATH SHA256         write a file from stdin, for a model that the driver copies in

A model's receipt is written last. With one, nothing is fetched or changed again.
"""

import hashlib
import http.client
import io
import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, urljoin, urlsplit

WAITING, FETCHED = "Waiting for the driver to copy in model ", "Fetched: "
PATIENCE_S = 6 * 3600  # for a driver, which may have to download and convert the model first
TRIES = 4


class NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        return None


def write(path: Path, source: IO[bytes], sha256: str = "", size: int | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    digest, draft = hashlib.sha256(), path.with_name(f".{path.name}.{os.urandom(4).hex()}.part")
    try:
        with draft.open("wb") as file:
            while block := source.read(2**20):
                digest.update(block)
                file.write(block)
            file.flush()
            os.fsync(file.fileno())
        if sha256 not in ("", digest.hexdigest()) or size not in (None, draft.stat().st_size):
            raise OSError(f"{path.name} arrived cut or changed")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def open_url(url: str, method: str) -> tuple[Any, dict[str, str]]:
    """Return the last response, and the headers of all. The token goes to the hub alone, and not to its CDN."""
    hub, headers, token = urlsplit(url)[:2], dict[str, str](), os.environ.get("HF_TOKEN")
    for _ in range(10):
        own = {"Authorization": f"Bearer {token}"} if token and urlsplit(url)[:2] == hub else {}
        request = urllib.request.Request(url, headers=own, method=method)
        try:
            response = urllib.request.build_opener(NoRedirects).open(request, timeout=60)
        except urllib.error.HTTPError as error:
            if "Location" not in error.headers:
                raise
            response = error
        headers = {name.lower(): value for name, value in response.headers.items()} | headers
        if response.status < 300:
            return response, headers
        url = urljoin(url, response.headers["Location"])
    raise OSError("the hub redirects without end")


def download(model: dict[str, Any]) -> str:
    """Fetch every file from the commit that the first comes from."""
    root = f"{model['endpoint']}/{model['repo']}/resolve"
    first = f"{root}/{quote(model['revision'], safe='')}/{quote(next(iter(model['files'])))}"
    commit = open_url(first, "HEAD")[1].get("x-repo-commit") or model["revision"]
    for name, (place, size) in model["files"].items():
        path = Path(place.replace("@COMMIT@", commit))
        for tries in range(TRIES if not (path.exists() and path.stat().st_size == size) else 0):
            try:
                print(f"Downloading {name} of {model['repo']}", flush=True)
                response, headers = open_url(f"{root}/{quote(commit, safe='')}/{quote(name)}", "GET")
                sha256 = headers.get("x-linked-etag", "").strip('"')
                write(path, response, sha256 if len(sha256) == 64 else "", size)
                break
            except (OSError, http.client.HTTPException):
                if tries == TRIES - 1:
                    raise
                time.sleep(2**tries)
    if model["ref"]:
        write_text(Path(model["ref"]), commit)
    return f"{model['repo']}@{commit}"


def write_text(path: Path, text: str) -> None:
    write(path, io.BytesIO(text.encode()))


def install_packages(folder: Path, packages: list[str]) -> None:
    has_them = subprocess.run(
        [sys.executable, "-c", "import httptools, prometheus_client, uvloop"], capture_output=True
    )
    if has_them.returncode and not folder.exists():
        draft = folder.with_name(f".{folder.name}.{os.urandom(4).hex()}.part")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-cache-dir", "--target", str(draft)]
        if subprocess.run([*pip, *packages]).returncode:
            sys.exit("The gateway's packages could not be installed. Set gateway.base_image to one that has them.")
        draft.rename(folder)


def fill(order: dict[str, Any]) -> None:
    install_packages(Path(order["packages_folder"]), order["packages"])
    for number, model in enumerate(order["models"]):
        receipt, deadline = Path(model["receipt"]), time.monotonic() + PATIENCE_S
        if model["files"] and not receipt.exists():
            try:
                write_text(receipt, download(model))
            except (OSError, http.client.HTTPException) as error:
                fix = "A gated model needs HF_TOKEN, and a cluster with no way to the hub kubernetes.upload_models."
                sys.exit(f"Cannot fetch {model['repo']}: {error}. {fix}")
        if has_waited := not receipt.exists():
            print(f"{WAITING}{number}", flush=True)
        while not receipt.exists():
            if time.monotonic() > deadline:
                sys.exit(f"{model['repo']} was not copied in.")
            time.sleep(0.2)
        time.sleep(1 if has_waited else 0)  # or the pod could end under the driver's last command
    print(FETCHED + json.dumps([Path(model["receipt"]).read_text() for model in order["models"]]))


if __name__ == "__main__":
    if sys.argv[1] == "fill":
        fill(json.loads(sys.argv[2]))
    else:
        write(Path(sys.argv[2]), sys.stdin.buffer, sys.argv[3])

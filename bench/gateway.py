"""The gateway beside nginx, on the same streams in the same run."""

import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import aiohttp
import psutil
import requests

from bench.measure import at_most, peak_mib
from seatrial.base.errors import CouldNotRun
from seatrial.client.api import is_healthy
from seatrial.gateway.keys import NamedKey, encode_keys, key_hash
from seatrial.gateway.routes import LaneRoute, Routes, RouteTable
from tests.support.servers import Started, free_port, serving, wait_until

STREAMS, REQUESTS, TOKENS, ROUNDS = 64, 256, 256, 5
KEY = "the-benchmark's-key"
BODY = {"model": "gpt", "messages": [{"role": "user", "content": "word " * 512}], "max_tokens": TOKENS, "stream": True}
NGINX_CONF = """
daemon off; master_process off; pid {folder}/pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log off; client_body_temp_path {folder}; proxy_temp_path {folder};
  fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
  upstream lane {{ server {lane}; keepalive 128; }}
  server {{
    listen 127.0.0.1:{port};
    proxy_buffering off; proxy_http_version 1.1; proxy_set_header Connection "";
    location / {{ proxy_pass http://lane; }}
  }}
}}
"""


@contextmanager
def nginx(folder, lane_url):
    if not (program := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        raise CouldNotRun("nginx is the peer, and is not installed. On Debian: apt-get install nginx-light")
    port = free_port()
    (folder / "conf").write_text(NGINX_CONF.format(folder=folder, port=port, lane=lane_url.removeprefix("http://")))
    with subprocess.Popen([program, "-e", "stderr", "-c", folder / "conf"]) as process:
        try:
            wait_until(lambda: is_healthy(f"http://127.0.0.1:{port}/health"))
            yield Started(f"http://127.0.0.1:{port}", process)
        finally:
            process.kill()


def gateway_as_rolled_out(folder, lane_url, log):
    lane = LaneRoute("m", lane_url, aliases=["gpt"])
    (folder / "routes.json").write_bytes(Routes(RouteTable({"m": lane})).encode())
    (folder / "keys.json").write_bytes(encode_keys([NamedKey("bench", key_hash(KEY), "")]))
    files = ["--routes", folder / "routes.json", "--keys", folder / "keys.json"]
    return serving(sys.executable, "-m", "seatrial.scripts.gateway", *files, "--log-requests", stdout=log)


async def send_streams(url):
    async def user(session):
        for _ in range(REQUESTS // STREAMS):
            async with session.post(f"{url}/v1/chat/completions", json=BODY, raise_for_status=True) as reply:
                assert (await reply.read()).count(b" word") == TOKENS

    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {KEY}"}) as session:
        await asyncio.gather(*(user(session) for _ in range(STREAMS)))


def cpu_s_of_a_round(proxy):
    process = psutil.Process(proxy.process.pid)
    before = sum(process.cpu_times()[:2])
    asyncio.run(send_streams(proxy.url))
    return sum(process.cpu_times()[:2]) - before


def beside_nginx():
    """64 streams at once and 256 in all, of 256 tokens 10 ms apart, through each proxy in turn: the median of five
    rounds, by the CPU time of the proxy's process. The gateway has a routes file, an alias, a named key, its metrics
    and its log. nginx has one worker, no buffering, kept connections and no log."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        Path(scratch, "log").open("wb") as log,
        serving(sys.executable, "-m", "bench.paced_server") as lane,
        nginx(Path(scratch), lane.url) as peer,
        gateway_as_rolled_out(Path(scratch), lane.url, log) as ours,
    ):
        rounds = [(cpu_s_of_a_round(ours), cpu_s_of_a_round(peer)) for _ in range(ROUNDS)]
        page = requests.get(f"{ours.url}/metrics/gateway", headers={"X-Api-Key": KEY}).text
        counted = next(line for line in page.splitlines() if 'tokens_total{key="bench",kind="completion"' in line)
        logged = [json.loads(line)["completion_tokens"] for line in Path(log.name).read_text().splitlines()]
        assert float(counted.split()[-1]) == sum(logged) == ROUNDS * REQUESTS * TOKENS
        ratios = [ours_s / peer_s for ours_s, peer_s in rounds]
        yield at_most(
            "gateway.cpu",
            "Gateway's CPU",
            median(ratios),
            1.5,
            "{value:.2f} times nginx's, with rounds from {least:.2f} to {most:.2f} (target: at most {target:g})",
            least=min(ratios),
            most=max(ratios),
            rounds_s=rounds,
        )
        yield at_most(
            "gateway.memory",
            "Gateway's peak memory in that run",
            peak_mib(ours.process.pid),
            60,
            "{value:.0f} MiB, and nginx's {nginx_mib:.0f} (target: at most {target:g})",
            nginx_mib=peak_mib(peer.process.pid),
        )


BENCHMARKS = [beside_nginx]

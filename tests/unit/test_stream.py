import http.server
import shutil
import ssl
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from seatrial.probes import stream
from seatrial.probes.batched_reads import BatchedReads
from seatrial.probes.reply import read_reply
from seatrial.probes.stream import Client
from seatrial.probes.target import Target
from tests.support.box import unavailable
from tests.support.servers import free_port

BODY = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "max_tokens": 21, "ignore_eos": True}


@pytest.mark.parametrize("tokens_a_chunk", [1, 4])
def test_each_figure_matches_the_script(engine, tokens_a_chunk):
    engine.script(ttft_s=0.4, token_s=0.05, thinking=9, tokens_a_chunk=tokens_a_chunk)
    reply = Client(engine.url).chat(BODY)
    assert (reply.error, reply.prompt_tokens, reply.completion_tokens) == (None, 8, 21)
    assert 0.39 < reply.ttft_s < 0.6
    assert reply.first_answer_s == pytest.approx(0.4 + (8 + tokens_a_chunk) * 0.05, abs=0.2)
    assert reply.tpot_s == pytest.approx(0.05, rel=0.2)
    assert reply.wall_s == pytest.approx(1.4, abs=0.2)


@pytest.mark.parametrize(
    ("fault", "cause"), [("cut", "was cut"), ("error", "EngineCore died"), ("no_done", "[DONE]"), ("http_500", "500")]
)
def test_each_fault_is_a_failed_request(engine, fault, cause):
    engine.script(fault=fault)
    assert cause in Client(engine.url).chat(BODY).error


def test_only_silence_times_out(engine):
    engine.script(token_s=0.06)
    assert Client(engine.url, silence_s=0.8).chat(BODY).error is None
    engine.script(ttft_s=3600)
    assert "silent for 0.1 s" in Client(engine.url, silence_s=0.1).chat(BODY).error


def test_nobody_listening_is_a_failed_request():
    assert "cannot connect" in Client(f"http://127.0.0.1:{free_port()}").chat(BODY).error


def test_https_is_verified_and_carries_the_key(monkeypatch):
    if not shutil.which("openssl"):
        unavailable("openssl is not installed")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out cert -subj /CN=x"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(make.split(), check=True, capture_output=True)
    data, seen = Path(__file__).parents[1] / "data", []

    class Replay(http.server.BaseHTTPRequestHandler):
        def answer(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            self.send_response(200)
            self.end_headers()
            self.wfile.write((data / ("vllm-models.json" if self.command == "GET" else "vllm-stream.sse")).read_bytes())

        do_GET = do_POST = answer

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert", "key")
    with http.server.HTTPServer(("127.0.0.1", 0), Replay) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"https://127.0.0.1:{server.server_port}/behind/a/proxy"
        assert "CERTIFICATE_VERIFY_FAILED" in Client(url).chat(BODY).error
        monkeypatch.setenv("SSL_CERT_FILE", "cert")
        monkeypatch.setenv("SEATRIAL_API_KEY", "sesame")
        assert Target.at(f"{url}/v1").client.chat(BODY).text == "17 + 25"
        server.shutdown()
    assert seen[-1] == ("/behind/a/proxy/v1/chat/completions", "Bearer sesame")


def test_only_the_middle_of_a_stream_is_read_in_batches():
    marks, event = [], b'data: {"delta":{"%s":"%s"}}\n\n'
    reads = BatchedReads(SimpleNamespace(setsockopt=lambda *option: marks.append(option[-1])), 100)
    for data in (event % (b"content", b""), event % (b"reasoning", b"hm")):
        assert (reads.on_read(data), marks) == (True, [])
    token = event % (b"content", b"a")
    assert [reads.on_read(token * 8) for _ in range(10)] == [True] * 9 + [False]
    assert marks == [8 * len(token), 1]


@pytest.mark.parametrize("script", [{}, {"tokens_a_chunk": 5}, {"stops_after": 10}])
def test_a_stream_that_is_read_in_batches_ends_whole_even_if_it_ends_early(engine, script):
    engine.script(token_s=0.001, **script)
    target = Target.at(engine.url, silence_s=20)
    payload = stream.encode(target.request("Hi", 100, 100))
    reply = read_reply(stream.run(target.client.exchange(payload, forced_tokens=100))[0])
    assert (reply.error, len(reply.text.split())) == (None, script.get("stops_after", 100))

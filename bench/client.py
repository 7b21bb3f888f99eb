"""What the probes cost, and how true their clock is."""

import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from bench.measure import at_most, cost_of
from bench.paced_server import TOKEN_S, TTFT_S
from seatrial.models import hub
from tests.support.servers import fake_engine, serving

WORK = ["--concurrency", 64, "--requests", 256, "--prompt-tokens", 512, "--gen-tokens", 256]


def paced_server(*flags):
    return serving(sys.executable, "-m", "bench.paced_server", *flags)


def probe(script, url, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        argv = [sys.executable, "-m", f"seatrial.scripts.{script}", "--url", url, "--no-wait", "--json", *flags]
        cost = cost_of(argv, os.environ | {"SEATRIAL_EVIDENCE": scratch, "SEATRIAL_HOME": scratch})
    return cost, json.loads(cost.stdout)["cells"][0]


def llama_benchy(url):
    tokenizer = hub.fetch_snapshot("HuggingFaceTB/SmolLM2-135M-Instruct", None)
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        argv = [os.environ["LLAMA_BENCHY"], "--base-url", f"{url}/v1", "--model", "m", "--tokenizer", tokenizer]
        argv += ["--pp", 512, "--tg", 256, "--concurrency", 64, "--runs", 4, "--no-warmup", "--skip-coherence"]
        argv += ["--latency-mode", "none", "--book-url", f"{url}/book", "--format", "json", "--save-result", result]
        cost = cost_of(argv, os.environ | {"HOME": scratch, "HF_HUB_OFFLINE": "1"})
        return cost, json.loads(result.read_text())["benchmarks"][0]["e2e_ttft"]["mean"]


def vllm_rs(url):
    tokenizer = hub.fetch_snapshot("HuggingFaceTB/SmolLM2-135M-Instruct", None)
    with tempfile.TemporaryDirectory() as scratch:
        argv = [os.environ["VLLM_RS"], "bench", "serve", "--backend", "openai-chat", "--base-url", url, "--model", "m"]
        argv += ["--endpoint", "/v1/chat/completions", "--dataset-name", "random", "--tokenizer", tokenizer]
        argv += ["--random-input-len", 512, "--random-output-len", 256, "--num-prompts", 256, "--max-concurrency", 64]
        argv += [
            "--ignore-eos",
            "--disable-tqdm",
            "--save-result",
            "--result-dir",
            scratch,
            "--result-filename",
            "r.json",
        ]
        cost = cost_of(argv, os.environ | {"HOME": scratch, "HF_HUB_OFFLINE": "1"})
        result = json.loads(Path(scratch, "r.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (256, 256 * 256)
    return cost


def beside_vllms_rust_client():
    """The same work, by load_bench and by `vllm-rs bench serve` of vLLM 0.35, nine times each in turn: the median
    ratio, of the whole process with its start-up. The server has no tokenizer, so neither checks its prompts there."""
    pairs = []
    with paced_server("--no-tokenizer") as server:
        for _ in range(9):
            ours, cell = probe("load_bench", server.url, *WORK)
            assert (cell["ok"], cell["total_output_tokens"]) == (256, 256 * 256)
            pairs.append((ours.cpu_s, vllm_rs(server.url).cpu_s))
    ratios = [ours_s / peer_s for ours_s, peer_s in pairs]
    yield at_most(
        "load_bench.cpu_against_rust",
        "Load client's CPU time, against vLLM's",
        median(ratios),
        0.9,
        "{value:.2f} times that of vLLM's Rust client ({least:.2f} to {most:.2f}), "
        "{ours_s:.1f} s against {peer_s:.1f} s (target: at most {target:g})",
        least=min(ratios),
        most=max(ratios),
        ours_s=median(ours_s for ours_s, _ in pairs),
        peer_s=median(peer_s for _, peer_s in pairs),
    )


def beside_llama_benchy():
    """64 streams, 256 requests, 512 tokens in and 256 out, from a loopback server whose first token comes after 200 ms
    and the rest every 10 ms. One run of load_bench and one of llama-benchy 0.4.0: whole process tree, with start-up."""
    with paced_server() as server:
        ours, cell = probe("load_bench", server.url, *WORK)
        peer, peer_ttft_ms = llama_benchy(server.url)
    assert (cell["ok"], cell["total_output_tokens"]) == (256, 256 * 256)
    ratio, ttft_ms = ours.cpu_s / peer.cpu_s, cell["ttft_ms"]["p50"]
    yield at_most(
        "load_bench.cpu",
        "Load client's CPU time",
        ratio,
        0.4,
        "{value:.2f} times llama-benchy's, {ours_s:.1f} s against {peer_s:.1f} s (target: at most {target:g})",
        ours_s=ours.cpu_s,
        peer_s=peer.cpu_s,
    )
    yield at_most(
        "load_bench.peak_memory",
        "Load client's peak memory",
        ours.peak_mib,
        80,
        "{value:.0f} MiB, against llama-benchy's {peer_mib:.0f} (target: at most {target:g})",
        peer_mib=peer.peak_mib,
    )
    yield at_most(
        "load_bench.tpot_error",
        "Error in time per token",
        abs(cell["tpot_ms"]["p50"] / (TOKEN_S * 1000) - 1) * 100,
        1,
        "{value:.2f}% (target: at most {target:g}%)",
    )
    error = abs(ttft_ms / (TTFT_S * 1000) - 1) * 100
    figures = {"median_ms": ttft_ms, "mean_ms": cell["ttft_ms"]["mean"], "peer_mean_ms": peer_ttft_ms}
    yield at_most(
        "load_bench.ttft_error",
        "Error in time to first token",
        error,
        3,
        "{value:.1f}% (target: at most {target:g}%). "
        "For a true 200 ms, the mean is {mean_ms:.0f} ms, and llama-benchy's {peer_mean_ms:.0f} ms",
        **figures,
    )


def a_thousand_streams():
    """2,000 requests of 256 tokens from the same server, 1,000 at once."""
    with paced_server() as server:
        cost, cell = probe("load_bench", server.url, "--concurrency", 1000, "--requests", 2000, "--gen-tokens", 256)
    yield at_most(
        "load_bench.failed_of_2000",
        "Failed requests of 2,000",
        2000 - cell["ok"],
        0,
        "{value} (target: at most {target:g}), in {cpu_s:.0f} s of CPU time and {mib:.0f} MiB",
        cpu_s=cost.cpu_s,
        mib=cost.peak_mib,
    )


def long_needles():
    """The whole needle_probe command, with start-up and sizing, against a scripted engine whose tokens are words."""
    with fake_engine(engine="vllm", context=2**24) as engine:
        (one, first), (ten, second) = (probe("needle_probe", engine.url, "--tokens", size) for size in (10**6, 10**7))
    assert first["verdict"] == second["verdict"] == "pass"
    yield at_most(
        "needle.1m_cpu", "1M-token needle, CPU time", one.cpu_s, 3, "{value:.1f} s (target: at most {target:g})"
    )
    yield at_most(
        "needle.1m_peak_memory",
        "1M-token needle, peak memory",
        one.peak_mib,
        150,
        "{value:.0f} MiB (target: at most {target:g})",
    )
    yield at_most(
        "needle.10m_cpu",
        "10M-token needle, CPU time",
        ten.cpu_s / one.cpu_s,
        12,
        "{value:.1f} times that of 1M (target: at most {target:g}), in {mib:.0f} MiB",
        cpu_s=ten.cpu_s,
        mib=ten.peak_mib,
    )


BENCHMARKS = [beside_llama_benchy, beside_vllms_rust_client, a_thousand_streams, long_needles]

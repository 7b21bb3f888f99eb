"""The tutorial's commands, and `init` followed by a rollout, on real llama.cpp."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import requests

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def use_own_port(shape, box):
    shape.write_text(shape.read_text().replace("[lanes.", f"[gateway]\nport = {box.port}\n\n[lanes.", 1))


@pytest.mark.parametrize("with_ab", [False, pytest.param(True, marks=pytest.mark.drill)])
def test_the_tutorials_commands_print_what_it_shows(box, real_model, with_ab):
    sections = TUTORIAL.read_text().replace("8001", str(box.port)).split("\n## ")
    text = "\n".join(section for section in sections if with_ab or "seatrial ab" not in section)
    blocks = re.findall(r"```(sh|text)\n(.*?)```", text, re.DOTALL)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-ec", blocks[0][1]], env=env, check=True)
    use_own_port(box.folder / "chat.toml", box)
    script = "".join(f"echo @@{at}\n{text}" for at, (kind, text) in enumerate(blocks) if at and kind == "sh")
    with (box.folder / "printed").open("w") as printed:
        code = subprocess.call(
            ["bash", "-ec", f"trap 'touch stop' EXIT\n{script}"], env=env, stdout=printed, stderr=printed
        )
    output = (box.folder / "printed").read_text()
    assert code == 0, output
    by_block = dict(re.findall(r"@@(\d+)\n(.*?)(?=@@|\Z)", output, re.DOTALL))
    shown = [
        (line, by_block[str(at - 1)])
        for at, (kind, text) in enumerate(blocks)
        if kind == "text"
        for line in text.splitlines()
    ]
    assert len(shown) >= 7
    for line, printed in shown:
        assert line in printed
    assert len((box.folder / "statuses.txt").read_text().split()) >= 5
    report = (box.folder / "report.html").read_text()
    assert "broken" in report
    assert ("decode_tps" in report) == with_ab


def test_an_embedders_name_is_enough_to_serve_it(box, real_model):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    shape = box.folder / box.run("init", "--model", model, "--board", "cpu")["shape"]
    use_own_port(shape, box)
    box.run("rollout", "--shape", shape)
    reply = requests.post(f"{box.url}/v1/embeddings", json={"model": model, "input": "A boat."}).json()
    assert len(reply["data"][0]["embedding"]) == 384


@pytest.mark.drill
def test_a_chat_models_name_is_enough_to_serve_it(box):
    shape = box.folder / box.run("init", "--model", "HuggingFaceTB/SmolLM2-360M-Instruct", "--board", "cpu")["shape"]
    use_own_port(shape, box)
    box.run("rollout", "--shape", shape)
    assert "Paris" in box.ask()


@pytest.mark.drill
def test_a_llama_swap_config_serves_under_its_old_names_and_port(box, real_model):
    Path("config.yaml").write_text(
        f"""
macros:
  server: llama-server --port ${{PORT}} -m {real_model}
models:
  "Small:Q8":
    cmd: ${{server}} -c 1000 -np 2
    aliases: [gpt-4o]
  tiny:
    cmd: ${{server}} -c 512
"""
    )
    shape = box.folder / box.run("init", "--source", "config.yaml", "--board", "cpu")["shape"]
    shape.write_text(shape.read_text().replace("8080", str(box.port)))
    box.run("rollout", "--shape", shape)
    assert all("Paris" in box.ask(name) for name in ("Small:Q8", "gpt-4o", "tiny"))

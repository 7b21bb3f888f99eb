import functools
import os
import shutil
import time
from contextlib import ExitStack

import pytest
from filelock import FileLock
from hypothesis import settings

from seatrial.base import paths, runner
from seatrial.base.errors import CouldNotRun
from seatrial.models import hub_lookup
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from seatrial.runtimes import compose
from seatrial.scripts.fetch_shape import fetch_shape
from tests.support import fake_railway
from tests.support.box import ScratchBox, unavailable
from tests.support.fake_hub import fake_hub
from tests.support.fake_runpod import GPU, KEY, fake_runpod
from tests.support.image import ensure_image
from tests.support.released import unpack_release
from tests.support.servers import fake_engine
from tests.support.targets import queue, write_target

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """No test reaches the user's home, evidence or key. Downloads are shared, since they are large."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEATRIAL_CACHE", str(paths.cache()))
        patch.setenv("SEATRIAL_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("SEATRIAL_EVIDENCE", str(tmp_path_factory.mktemp("evidence")))
        patch.delenv("SEATRIAL_API_KEY", raising=False)
        yield


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("SEATRIAL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SEATRIAL_EVIDENCE", str(tmp_path / "evidence"))
    monkeypatch.chdir(tmp_path)
    # A plan asks only a test's own hub.
    monkeypatch.setattr(hub_lookup, "_unreachable", {os.environ.get("HF_ENDPOINT")})


@pytest.fixture
def box(tmp_path):
    scratch = ScratchBox(tmp_path)
    yield scratch
    if (tmp_path / "home" / "lock").exists():
        scratch.take_down()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub of the test's own, with a cache of its own."""
    with fake_hub() as started:
        monkeypatch.setenv("HF_ENDPOINT", started.url)
        monkeypatch.setenv("SEATRIAL_CACHE", str(tmp_path / "cache"))
        yield started


@pytest.fixture(scope="session")
def running_engine():
    """Return the engine of a dialect, which is started when it is first asked for."""
    with ExitStack() as stack:
        yield functools.cache(lambda dialect: stack.enter_context(fake_engine(engine=dialect, context=65536)))


@pytest.fixture(params=["vllm", "llamacpp"])
def engine(request, running_engine):
    """A scripted engine in each dialect."""
    started = running_engine(request.param)
    started.dialect = request.param
    started.script(reset=True)
    return started


@pytest.fixture(scope="session")
def compose_command():
    try:
        return list(compose.compose_command()[0])
    except CouldNotRun:
        unavailable("Docker Compose 2 or newer is not installed")


@pytest.fixture(scope="session")
def docker(compose_command, tmp_path_factory):
    if runner.attempt(["docker", "info"]) is None or not shutil.which("curl"):
        unavailable("no Docker engine answers, or curl is not installed")
    with FileLock(tmp_path_factory.getbasetemp().parent / "image.lock"):  # the workers share that folder
        ensure_image()


@pytest.fixture
def compose_box(docker, box):
    box.runtime = "compose"
    return box


@pytest.fixture(params=["box", "compose_box"])
def either_box(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def real_model(tmp_path_factory):
    """The path of SmolLM2-135M in Q8_0, with llama.cpp fetched."""
    source = load_shape("cpu-small")
    try:
        with FileLock(tmp_path_factory.getbasetemp().parent / "model.lock"):
            fetch_shape(source)
    except CouldNotRun as error:
        unavailable(f"llama.cpp or the model cannot be fetched: {error}")
    return render_release(source).models["chat"]


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The folder of the released Seatrial's files."""
    return unpack_release(tmp_path_factory.mktemp("released"))


@pytest.fixture
def railway(monkeypatch):
    monkeypatch.setenv("RAILWAY_API_TOKEN", fake_railway.TOKEN)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name, value in fake_railway.QUICK.items():
        monkeypatch.setattr(f"seatrial.fleet.{name}", value)
    with fake_railway.fake_railway() as fake:

        def declare(services, readonly=False, **keys):
            write_target(
                fleet={"readonly": readonly, "railway": {"main": fake_railway.account(fake, services, **keys)}}
            )

        fake.declare = declare
        yield fake


@pytest.fixture
def runpod(monkeypatch):
    monkeypatch.setenv("RUNPOD_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with fake_runpod() as fake:

        def declare(readonly=False, **keys):
            spec = {"count": 2, "gpu_type": GPU, "image": "i", "max_usd_per_hour": 1.0, "max_usd_total": 10.0}
            trials = {"q": queue("out(loss=1)")}
            write_target(fleet={"readonly": readonly, "runpod": spec | {"api_url": fake.url} | keys}, queue=trials)

        fake.declare, fake.ours = declare, lambda: [name for name in fake.pods if name.startswith("pod_")]
        yield fake
        assert len(fake.pods) - len(fake.ours()) == 3  # no test may touch the others


@pytest.fixture
def later(monkeypatch):
    now = time.time
    return lambda hours: monkeypatch.setattr(time, "time", lambda: now() + hours * 3600)

import shutil

import pytest

from tests.support.box import unavailable


@pytest.fixture(autouse=True)
def needs_vllm():
    if shutil.which("vllm") is None:
        unavailable("vLLM is not on the PATH. `nox -s vllm` builds it")

"""Lines and fields that differ between the engines' versions and builds."""

import pytest

from seatrial.base.errors import BadKey
from seatrial.client.api import Server
from seatrial.engines import llamacpp, vllm
from seatrial.engines.common import diagnose
from seatrial.spec.shape import LaneSpec


def lane(engine, **args):
    return LaneSpec(engine=engine, model="a/b", context=2048, args=args)


@pytest.mark.parametrize(
    ("log", "args", "tokens"),
    [
        ("load_model: initializing, n_slots = 4, n_ctx_slot = 2048, kv_unified = 'true'", {}, 2048),
        ("load_model: initializing, n_slots = 4, n_ctx_slot = 2048, kv_unified = 'false'", {}, 8192),
        ("initializing slots, n_slots = 2\nnew slot, n_ctx = 2048", {"kv-unified": True}, 2048),
    ],
)
def test_llamacpps_pool(log, args, tokens):
    assert llamacpp.read_boot(log, lane("llamacpp", **args)).kv_tokens == tokens


def test_vllms_refusal_on_a_cpu_has_a_remedy():
    log = "Available memory on node 0 (0.6/23.54 GiB) on kv cache allocation is less than requested memory for kv"
    assert "VLLM_CPU_KVCACHE_SPACE" in diagnose(log, vllm.FAILURES)[1].remedy


def test_vllms_other_name_for_the_fraction_is_refused_and_its_other_caches_are_small():
    with pytest.raises(BadKey, match="memory_fraction"):
        vllm.validate(lane("vllm", device_memory_utilization=0.9))
    assert vllm.cache(lane("vllm", kv_cache_dtype="int8_per_token_head"), on_gpu=True).value_bytes == 1


def test_an_adapter_on_vllm_has_its_bases_context(monkeypatch):
    listed = [{"id": "chat.base", "max_model_len": 2048, "parent": None}, {"id": "chat", "parent": "chat.base"}]
    monkeypatch.setattr(Server, "get", lambda *_: {"data": listed})
    assert Server("127.0.0.1:1").chat_model("chat").context == 2048

import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial.probes import stream
from seatrial.probes.reply import Response, read_reply
from seatrial.probes.token_runs import JoinedStream

DATA = Path(__file__).parents[1] / "data"
FINISH = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 11}}


def event(value):
    return b"data: %s\n\n" % (value if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False).encode())


def delta(**fields):
    return event({"choices": [{"delta": fields}]})


END = event(FINISH) + event(USAGE) + event(b"[DONE]")


def read(*chunks, status=200, broken=None):
    """Chunk N arrives at second N."""
    return read_reply(Response(status, True, list(chunks), list(range(len(chunks))), len(chunks), broken))


@pytest.mark.parametrize(
    ("name", "text", "cached", "last"), [("vllm", "17 + 25", None, 6), ("llamacpp", "17+25 is", 0, 6)]
)
def test_real_captures(name, text, cached, last):
    reply = read(*(part + b"\n\n" for part in (DATA / f"{name}-stream.sse").read_bytes().split(b"\n\n")))
    assert (reply.error, reply.text, reply.finish_reason) == (None, text, "length")
    assert (reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens) == (39, 6, cached)
    assert (reply.ttft_s, reply.last_token_s, reply.tpot_s) == (1, last, 1)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_thinking_is_the_first_token_but_not_the_first_answer(field):
    reply = read(delta(role="assistant", content=""), b": ping\n\n", delta(**{field: "hm"}), delta(content="é"), END)
    assert (reply.ttft_s, reply.first_answer_s, reply.reasoning, reply.text) == (2, 3, "hm", "é")


def test_a_tool_call_is_a_first_token():
    assert read(delta(role="assistant"), delta(tool_calls=[{"index": 0}]), END).ttft_s == 1


def test_tokens_come_from_usage_not_from_chunks():
    assert read(delta(content="a"), delta(content="b c d e f"), delta(content="g h i j k"), END).tpot_s == 2 / 10
    assert read(delta(content="a"), delta(content="b"), event(FINISH), event(b"[DONE]")).tpot_s is None


def test_a_buffered_stream_has_no_time_per_token():
    assert read(delta(content="a") + delta(content="b") + END).tpot_s is None
    flushed = Response(200, True, [delta(content="a"), delta(content="b"), END], [1, 1.001, 1.001])
    assert read_reply(flushed).tpot_s is None


def test_an_empty_text_is_a_token_unless_it_only_closes_the_stream():
    closing = event({"choices": [{"delta": {"content": ""}, "finish_reason": "stop"}]})
    assert read(delta(content="a"), delta(content=""), closing, END).last_token_s == 1


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        (b"", "ended early"),
        (event(FINISH) + event(USAGE), "ended early"),
        (event(b"[DONE]"), "did not finish"),
        (event({"choices": [{"delta": {}, "finish_reason": "abort"}]}) + event(b"[DONE]"), "abort"),
        (event({"error": {"message": "boom"}}) + END, "boom"),
        (event({"object": "error", "message": "boom"}) + END, "boom"),
        (b"event: error\ndata: boom\n\n" + END, "boom"),
        (b'error: {"message": "boom"}\n\n' + END, "boom"),
        (event(b"{torn") + END, "not JSON"),
        (event(b"[1]") + END, "not in the OpenAI form"),
    ],
)
def test_a_stream_that_is_not_whole_fails_despite_its_200(tail, cause):
    assert cause in read(delta(content="a"), tail).error


@pytest.mark.parametrize("name", ["vllm", "llamacpp"])
def test_a_refusal_is_quoted(name):
    assert "tokens" in read((DATA / f"{name}-too-long.json").read_bytes(), status=400).error


BODY = (
    b"\xef\xbb\xbf: hello\n\nid: 1\nretry: 5\n"
    + delta(role="assistant")
    + b'data:{"choices":\ndata: [{"delta": {"reasoning": "data: x"}}]}\n\n'
    + delta(content="naïve 你好 \u2028")
    + delta(content="!")
    + END
)


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.booleans(), st.data())
def test_no_way_of_splitting_the_bytes_changes_a_result(newline, chunked, data):
    """Each read arrives at the time of its first byte's ten-byte block, so the times are checked too."""
    body = BODY.replace(b"\n", newline)
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
    if chunked:
        edges = sorted({0, len(body), *data.draw(st.lists(st.integers(0, len(body))))})
        parts = [body[a:b] for a, b in itertools.pairwise(edges)]
        wire = (
            head
            + b"Transfer-Encoding: chunked\r\n\r\n"
            + b"".join(b"%x\r\n%s\r\n" % (len(p), p) for p in [*parts, b""])
        )
    else:
        wire = head + b"\r\n" + body

    async def receive(cuts):
        exchange = stream._Exchange(b"", b"")
        exchange.sent_at = 0
        with pytest.MonkeyPatch.context() as patch:
            for start, end in itertools.pairwise(sorted({*range(0, len(wire), 10), *cuts, len(wire)})):
                patch.setattr(stream, "perf_counter", lambda start=start: start // 10)
                exchange.data_received(wire[start:end])
            exchange.connection_lost(None)
        return read_reply(exchange.response)

    whole = stream.run(receive([]))
    assert stream.run(receive(data.draw(st.lists(st.integers(0, len(wire)))))) == whole
    assert (whole.error, whole.reasoning, whole.text, whole.completion_tokens) == (
        None,
        "data: x",
        "naïve 你好 \u2028!",
        11,
    )
    assert whole.ttft_s < whole.first_answer_s < whole.last_token_s


TOKENS = st.sampled_from(["", "a", " word", '"', "\\", "\n\ndata: x", "é你", '"}]}'])


@given(
    st.lists(st.tuples(st.sampled_from(["content"] * 6 + ["reasoning"]), TOKENS), min_size=30, max_size=80),
    st.booleans(),
)
def test_joining_like_events_changes_no_text_and_no_time(deltas, is_sorted):
    deltas = sorted(deltas, key=lambda pair: pair[0], reverse=True) if is_sorted else deltas
    events = [{"id": "x" * 40, "choices": [{"delta": {key: text}, "finish_reason": None}]} for key, text in deltas]
    events.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
    chunks = [f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode() for event in events] + [b"data: [DONE]\n\n"]
    response = Response(200, True, chunks, list(map(float, range(len(chunks)))))
    joined = read_reply(response)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JoinedStream, "of", lambda body: JoinedStream(body, []))
        assert joined == read_reply(response)


def test_a_long_plain_reply_is_parsed_as_a_few_events():
    body = b"".join(b'data: {"choices":[{"index":0,"delta":{"content":" w%d"}}]}\n\n' % number for number in range(99))
    assert JoinedStream.of(body).body.count(b"data:") == 4

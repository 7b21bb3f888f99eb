import json
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial.adapt.export import ExportOptions, export_leg_corpus, parts
from seatrial.adapt.redaction import redact
from seatrial.base.errors import BadInput
from seatrial.scripts.export_leg_corpus import main


def pack(number, **keys):
    text = f"What is known of thing {number}."
    return {"format": "leg_block_pack_v1", "source_concept": f"c{number}", "crs": 0.9, "scrubbed_provlog": text} | keys


def batch(packs, **keys):
    return {"format": "leg_corpus_batch_v1", "packs": packs, "pack_count": len(packs)} | keys


def saved(name, value):
    lines = name.endswith(".jsonl")
    text = (
        value if isinstance(value, str) else "\n".join(map(json.dumps, value)) if lines else json.dumps(value, indent=1)
    )
    Path(name).write_text(text)
    return Path(name)


def export(name, value, **options):
    return export_leg_corpus([saved(name, value)], Path("out"), ExportOptions(**options))


def sides():
    return [
        list(map(json.loads, Path("out", name).read_bytes().splitlines())) for name in ("train.jsonl", "heldout.jsonl")
    ]


def test_every_wrapping_of_packs_gives_the_same_data():
    packs = [pack(n) for n in range(30)]
    first = export("batch.json", batch(packs))
    assert (first.read, first.exported) == (30, 30)
    assert export("packs.jsonl", packs).data == export("list.json", packs).data == first.data
    assert export("reply.json", batch([], pack_count=30, disk_export_path="batch.json")).data == first.data
    assert export("list.jsonl", json.dumps(packs, indent=1)).data == first.data
    assert export("one.json", pack(1)).exported == 1


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("m.json", {"format": "leg_corpus_manifest_v1", "packs_preview": [pack(1)]}, "only a preview"),
        ("r.json", batch([], pack_count=3, disk_export_path="gone.json"), "gone.json, which does not exist"),
        ("r.json", batch([], pack_count=3, disk_export_path="r.json"), "pack_count is 3, and it holds 0"),
        ("b.json", batch([pack(1)], pack_count=2), "pack_count is 2, and it holds 1"),
        ("p.jsonl", [pack(1, crs=0.5)], "No row to export.*low_crs"),
        ("p.jsonl", "", "No row to export"),
        ("p.jsonl", json.dumps(pack(1)) + "\n\n{oops\n", "line 3: not valid JSON: .*quotes: column 2 "),
        ("p.jsonl", [{"messages": [{"role": "narrator", "content": "x"}]}], "line 1: a turn has the role"),
        ("p.csv", "a,b\n1,2\n", "known header"),
    ],
)
def test_bad_input_is_refused_and_the_earlier_export_stays(name, value, message):
    export("good.jsonl", [pack(n) for n in range(5)])
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    with pytest.raises(BadInput, match=message):
        export(name, value)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_each_form_of_chat_data_is_the_same_row():
    forms = {
        "a.jsonl": [{"messages": [{"role": "user", "content": "Hé?"}, {"role": "assistant", "content": "A, b"}]}],
        "b.json": [{"conversations": [{"from": "human", "value": "Hé?"}, {"from": "gpt", "value": "A, b"}]}],
        "c.jsonl": [{"Prompt": "Hé?", "Completion": "A, b"}],
        "d.csv": '\ufeffMy answers\r\n\r\nQuestion;Answer\r\nHé?;"A, b"\r\n;\r\n',
    }
    assert len({export(name, value).data for name, value in forms.items()}) == 1


def test_each_skip_has_its_reason_and_no_text_is_printed(capsys):
    twin = pack(2, scrubbed_provlog=pack(1)["scrubbed_provlog"].upper())
    rest = [pack(3, crs=0.73), pack(4, crs=None), pack(5, scrubbed_provlog=" "), {"prompt": "x", "completion": ""}, 7]
    assert main([str(saved("p.jsonl", [pack(1, crs=0.74), twin, *rest])), "--out", "out", "--json"]) == 0
    printed = capsys.readouterr().out
    reasons = ("duplicate", "low_crs", "no_crs", "no_text", "no_answer", "unknown_form")
    assert json.loads(printed)["skipped"] == dict.fromkeys(reasons, 1)
    assert "is known" not in printed + Path("out/manifest.json").read_text()


def test_no_source_is_on_both_sides_and_growing_moves_no_row():
    long = [pack(n, scrubbed_provlog=" ".join(f"w{n}x{i}" for i in range(900))) for n in range(40)]
    assert export("a.jsonl", long).exported > 100
    before = sides()
    more = [pack(n) for n in range(80)]
    assert export("b.jsonl", more + long, grow=True, heldout_share=0.9).skipped == {"duplicate": 40}
    train, heldout = sides()
    assert [train[: len(before[0])], heldout[: len(before[1])]] == before
    assert before[1]
    assert not {row["source"] for row in train} & {row["source"] for row in heldout}
    assert export("b.jsonl", more, grow=True).exported == 0


def test_a_folder_of_the_users_own_rows_is_not_overwritten():
    Path("out").mkdir()
    with pytest.raises(BadInput, match="would be lost"):
        export("out/train.jsonl", [pack(1)])


@given(st.text("ab. \n", max_size=300), st.integers(4, 50))
def test_splitting_loses_nothing_but_space(text, most):
    pieces = list(parts(text, most))
    assert all(len(piece) <= most for piece in pieces)
    assert "".join("".join(pieces).split()) == "".join(text.split())


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("mail josé.b+x@sub.example.org.", "mail [email]."),
        ("key sk-" + "a1" * 12, "key [secret]"),
        ("HF_TOKEN=hf_" + "Ab" * 17, "HF_TOKEN=[secret]"),
        ('{"api_key": "two words"}', '{"api_key": "[secret]"}'),
        ("Password: hunter22 then", "Password: [secret] then"),
        ("AWS_SECRET_ACCESS_KEY=abc/def", "AWS_SECRET_ACCESS_KEY=[secret]"),
        ("Authorization: Bearer abc123def456ghi", "Authorization: Bearer [secret]"),
        ("postgres://ann:p@ss@db.example.org/x", "postgres://ann:[secret]@db.example.org/x"),
        ("-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY----- ok", "[secret] ok"),
        (r"/home/ann/a, /Users/ann.b/c and C:\Users\Ann Lee\d", r"~/a, ~/c and ~\d"),
        ("password = swordfish; **Password:** S3cr3t!Pass", "password = [secret]; **Password:** [secret]"),
        ('password: str = "a b c" DB_PASS=abcd', 'password: str = "[secret]" DB_PASS=[secret]'),
        (r"{\"secretAccessKey\": \"abcd\"}", r"{\"secretAccessKey\": \"[secret]\"}"),
        ("curl -u ann:abcd --password efgh /mnt/c/Users/ann/x", "curl -u ann:[secret] --password [secret] ~/x"),
        ("Authorization: Token 0123456789ab MY_TOKEN=a1b2c3d4e5f6", "Authorization: Token [secret] MY_TOKEN=[secret]"),
        ('f(primary_key=True, api_key=os.environ["X"], pad_token="<pad>") if password == typed', None),
        ("Time per token: 12.5ms, git@github.com:a/b, x@self.weight, GET /home/index.html", None),
        ("A task-oriented-programming-style token: word. max_tokens=4096 pkg@1.2.3 example.org/home/about", None),
    ],
)
def test_redaction(text, left):
    assert redact(text, Counter()) == (left or text)


def test_redaction_reaches_names_and_tool_calls():
    call = {"function": {"name": "login", "arguments": {"password": "swordfish", "to": "a@example.org"}}}
    turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]
    export("p.jsonl", [pack(1, source_concept="notes of a@example.org"), {"messages": turns}])
    assert not any(word in str(sides()) for word in ("swordfish", "example.org"))


def test_no_field_of_a_chat_is_lost_and_a_category_can_be_ignored_as_a_source():
    call = {"function": {"name": "f", "arguments": '{"a": 1}'}}
    turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]
    picture = [{"role": "user", "content": [{"type": "image_url"}]}, {"role": "assistant", "content": "A cat"}]
    rows = [
        {"question": "Who?", "context": "Ann rows.", "answer": "Ann", "history": [["Hi", "Hello"]], "source": "web"},
        {"messages": [*turns, {"role": "assistant", "content": "Bad", "weight": 0}], "tools": [{"name": "f"}]},
        {"messages": picture},
    ]
    assert export("c.jsonl", rows, heldout_share=0, source_key="").skipped == {"unknown_form": 1}
    first, second = sides()[0]
    assert ([turn["content"] for turn in first["messages"]], list(first)) == (
        ["Hi", "Hello", "Who?\n\nAnn rows.", "Ann"],
        ["messages"],
    )
    assert (second["messages"][-1]["tool_calls"][0]["function"]["arguments"], second["tools"]) == (
        {"a": 1},
        [{"name": "f"}],
    )


def test_mixed_chats_are_only_trained_on_and_never_give_away_a_held_out_row():
    task = [{"prompt": f"Please classify the message number {n}", "completion": "a"} for n in range(50)]
    general = [{"prompt": f"Tell me a thing about the number {n}", "completion": "me@example.org"} for n in range(50)]
    alone = export("task.jsonl", task)
    mixed = export(
        "task.jsonl", task, mix=str(saved("mix.jsonl", general + [row | {"completion": "b"} for row in task]))
    )
    assert (mixed.heldout, mixed.mixed) == (alone.heldout, 50 + alone.train)
    assert "me@example.org" not in str(sides())
    with pytest.raises(BadInput, match="--mix"):
        export("task.jsonl", task, mix=str(saved("none.jsonl", [{"a": 1}])))

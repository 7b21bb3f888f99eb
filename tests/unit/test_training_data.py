"""Training data as TRL, axolotl, verl and LLaMA-Factory spell it: nothing is learnt or lost in silence."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seatrial.scripts.export_leg_corpus import main

ASK = {"role": "user", "content": "Which way does the wind blow?"}
AGAIN = [{"role": "user", "content": "Look again."}, {"role": "assistant", "content": "From the west."}]
WIND = {"name": "wind", "parameters": {"type": "object", "properties": {"at": {"type": "string"}}}}
CALL = {"name": "wind", "arguments": {"at": "Hull"}}


@pytest.fixture
def export(capsys):
    """Export rows or a file. Return the command's JSON, with the rows that it wrote."""

    def run(data, *flags, code=0):
        path = data if isinstance(data, Path) else Path("data.jsonl")
        if path is not data:
            path.write_text("\n".join(map(json.dumps, data)))
        assert main([str(path), "--out", "out", "--heldout-share", "0", "--json", *flags]) == code
        result = json.loads(capsys.readouterr().out)
        return result | {
            "rows": [] if code else list(map(json.loads, Path("out/train.jsonl").read_text().splitlines()))
        }

    return run


def learnt(result):
    turns = [turn for row in result["rows"] for turn in row["messages"]]
    return [turn["content"] for turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]


def parquet(rows, name="data.parquet", metadata=None):
    pq.write_table(pa.Table.from_pylist(rows).replace_schema_metadata(metadata), name)
    return Path(name)


@pytest.mark.parametrize(
    ("key", "yes", "no"),
    [
        ("label", True, False),
        ("kto_tag", "True", "FALSE"),
        ("label", 1, 0),
        ("label", 1, -1),
        ("label", "chosen", "rejected"),
    ],
)
def test_a_rejected_row_is_counted_and_not_exported(export, key, yes, no):
    result = export(
        [{"prompt": "Up?", "completion": "Good", key: yes}, {"prompt": "Down?", "completion": "Bad", key: no}]
    )
    assert (learnt(result), result["skipped"]) == (["Good"], {"rejected_answer": 1})


@pytest.mark.parametrize(
    "mark",
    [
        {"train": False},
        {"training": False},
        {"weight": 0.0},
        {"loss_weight": 0.0},
        {"loss_mask": 0},
        {"loss_mask": [1, 0]},
        {"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]},
        {"content": [{"type": "text", "text": "Bad", "train": False}]},
    ],
)
def test_a_rejected_turn_stays_as_context_only(export, mark):
    result = export([{"messages": [ASK, {"role": "assistant", "content": "Bad"} | mark, *AGAIN]}])
    assert (learnt(result), len(result["rows"][0]["messages"])) == (["From the west."], 4)
    assert result["unlearnt_answers"] == 1


def test_marks_that_say_to_learn_change_nothing(export):
    answer = {"role": "assistant", "content": "North.", "train": True, "weight": 1, "loss_mask": None}
    result = export([{"messages": [ASK | {"loss_weight": 0.0}, answer]}])
    assert (learnt(result), result["ignored_keys"]) == (["North."], {})


@pytest.mark.parametrize(
    ("turn", "tools"),
    [
        ({"from": "function_call", "value": json.dumps(CALL)}, json.dumps([WIND])),
        ({"from": "function_call", "value": f"<tool_call>{json.dumps([CALL])}</tool_call>"}, [json.dumps(WIND)]),
        ({"role": "assistant", "tool_calls": [{"name": "wind", "args": {"at": "Hull"}}]}, json.dumps([WIND])),
        ({"role": "assistant", "function_call": CALL | {"arguments": '{"at": "Hull"}'}}, json.dumps(WIND)),
        ({"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(CALL)}]}, json.dumps([WIND])),
        (
            {"role": "assistant", "tool_calls": json.dumps([{"type": "function", "function": CALL}])},
            json.dumps([{"type": "function", "function": WIND}]),
        ),
    ],
)
def test_tools_and_calls_are_kept_in_one_form(export, turn, tools):
    (row,) = export([{"conversations": [ASK, turn], "tools": tools}])["rows"]
    assert row["tools"] == [{"type": "function", "function": WIND}]
    assert row["messages"][1] == {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": CALL}],
    }


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, {"role": "assistant", "content": "West.", "reasoning": "The flag."}]},
        {"messages": [ASK, {"role": "assistant", "content": "West.", "thinking": "The flag."}]},
        {"question": ASK["content"], "reasoning": "The flag.", "answer": "West."},
        {
            "messages": [
                ASK,
                {"role": "assistant", "content": [{"type": "reasoning", "value": "The flag."}, {"text": "West."}]},
            ]
        },
    ],
)
def test_reasoning_is_kept_under_any_key(export, row):
    answer = export([row])["rows"][0]["messages"][1]
    assert answer == {"role": "assistant", "content": "West.", "reasoning_content": "The flag."}


@pytest.mark.parametrize(
    ("row", "form", "words"),
    [
        ({"messages": [ASK, AGAIN[1]], "images": ["flag.png"]}, "not_text", "picture"),
        ({"messages": [ASK | {"content": [{"type": "image", "text": None}]}, AGAIN[1]]}, "not_text", "'image'"),
        ({"messages": [ASK | {"images": ["AAAA"]}, AGAIN[1]]}, "not_text", "picture"),
        ({"messages": [ASK, AGAIN[1]], "scan": {"bytes": "AAAA", "path": "a.png"}}, "not_text", "picture"),
        ({"messages": [ASK, AGAIN[1]], "image_1": "a.png"}, "not_text", "picture"),
        (
            {"messages": [ASK, {"role": "assistant", "tool_calls": [{"name": "f", "with": {"a": 1}}]}]},
            "bad_tool_call",
            "arg",
        ),
        ({"prompt": "Up?", "chosen": "Yes", "rejected": "No"}, "dpo_pair", "DPO"),
        ({"conversations": [ASK], "chosen": {"value": "Yes"}, "rejected": {"value": "No"}}, "dpo_pair", "DPO"),
        ({"prompt": [ASK], "reward_model": {"ground_truth": "West"}}, "rl_prompt", "reinforcement"),
        ({"segments": [{"label": True, "text": "Up"}]}, "segments", "axolotl"),
        ({"text": "Up", "category": "sky"}, "unknown_form", "text, category"),
        ({"messages": [ASK, {"from": "function_call", "value": "wind(Hull)"}]}, "bad_tool_call", "JSON"),
    ],
)
def test_a_refused_form_is_skipped_and_named(export, row, form, words):
    result = export([row, {"messages": AGAIN, "images": []}])
    assert (result["exported"], sum(result["skipped"].values()), result["refused"][form]["rows"]) == (1, 1, 1)
    assert words in export([row], code=2)["error"]


def test_a_tools_own_json_is_its_text(export):
    turns = [
        ASK,
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "content": [{"type": "gale"}]},
        AGAIN[1],
    ]
    assert export([{"messages": turns}])["rows"][0]["messages"][2]["content"] == '[{"type": "gale"}]'


def test_a_key_that_is_not_understood_is_reported_with_its_count(export, capsys):
    rows = [
        {"messages": [ASK, AGAIN[1] | {"content": f"{n}", "weight": 0.5}], "Score": n, "empty": None} for n in range(3)
    ]
    assert export([*rows, {"messages": AGAIN, "score": 9}])["ignored_keys"] == {"messages.weight": 3, "score": 4}
    main(["data.jsonl", "--out", "out"])
    assert "messages.weight (3), score (4)" in capsys.readouterr().out


def test_parquet_gives_the_rows_that_json_lines_does(export):
    calls = [CALL, {"name": "tide", "arguments": {"hour": 6}}]
    rows = [{"messages": [ASK, {"role": "assistant", "tool_calls": [{"function": call}]}]} for call in calls]
    rows.append({"messages": [ASK, AGAIN[1]]})
    assert export(parquet(rows))["rows"] == export(parquet(rows, "no-suffix"))["rows"] == export(rows)["rows"]
    Path("cut.parquet").write_bytes(Path("data.parquet").read_bytes()[:-20])
    assert "not a whole Parquet file" in export(Path("cut.parquet"), code=2)["error"]


def test_named_columns_read_any_table(export):
    flags, expected = ("--prompt-column", "Text", "--answer-column", "category"), ["lost_card", "fees"]
    Path("t.csv").write_text("Intents\n\ntext;Category;label\nMy card is gone;lost_card;0\nWhy this charge?;fees;1\n")
    assert "--prompt-column" in export(Path("t.csv"), code=2)["error"]
    assert learnt(export(Path("t.csv"), *flags)) == expected

    features = {"huggingface": json.dumps({"info": {"features": {"category": {"names": expected}}}})}
    table = parquet([{"text": "Gone", "category": 0}, {"text": "Why?", "category": 1}], metadata=features)
    assert learnt(export(table, *flags)) == expected
    assert "Did you mean 'category'" in export(table, *flags[:3], "categry", code=2)["error"]
    assert "go together" in export(table, *flags[:2], code=2)["error"]


def test_beside_named_columns_a_label_that_may_reject_is_never_guessed_at(export):
    flags, rows = ("--prompt-column", "q", "--answer-column", "a"), [{"q": f"{n}?", "a": f"{n}"} for n in range(3)]
    assert learnt(export([row | {"label": row["a"] == "1"} for row in rows], *flags)) == ["1"]
    one_refusal = [*(row | {"label": 1} for row in rows), {"q": "Why?", "a": "I cannot.", "label": 0}]
    assert "may mark rejected" in export(one_refusal, *flags, code=2)["error"]
    assert "may mark rejected" in export([row | {"label": 0} for row in rows], *flags, code=2)["error"]


def test_the_chosen_answers_of_dpo_pairs_can_be_learnt(export):
    Path("pairs.csv").write_text("prompt,chosen,rejected\nUp?,Yes,No\n")
    assert "DPO" in export(Path("pairs.csv"), code=2)["error"]
    pair = {"prompt": ASK["content"], "chosen": [ASK, AGAIN[1]], "rejected": "No"}
    result = export([pair], "--prompt-column", "prompt", "--answer-column", "chosen")
    assert (result["rows"], result["ignored_keys"]) == ([{"messages": [ASK, AGAIN[1]]}], {"rejected": 1})

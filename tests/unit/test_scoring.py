"""The questions file and its scorer."""

import json

import pytest

from seatrial.base.errors import BadInput
from seatrial.models.questions import MAX_QUESTIONS, Question, read_questions
from seatrial.quality.scoring import Scorer

INTENT = "Classify the message as billing, shipping, refund or card payment.\nMessage: My refund for the boots is late."
BULLETS = "Pick one label:\n- card_arrival\n- card_payment\n- lost_card\n\nText: Where is my new card?"
LETTERED = "Which is a fish?\nA) cod\nB) cow\nC) hen\nAnswer with the letter."


def asked(prompt, expect, match="words"):
    return Question([{"role": "user", "content": prompt}], [expect], match)


def is_right(prompt, expect, reply, match="words"):
    question = asked(prompt, expect, match)
    return Scorer([question]).score(question, reply).is_right


@pytest.mark.parametrize(
    ("prompt", "expect", "right", "wrong"),
    [
        (
            INTENT,
            "shipping",
            [
                "Shipping",
                "**shipping**.",
                "The message is about shipping.",
                "Shipping. The refund has not arrived.",
                "It is shipping, not billing.",
                "This is not about billing. It is shipping.",
                "It mentions a refund, but the category is: shipping",
                'The message "My refund for the boots is late" concerns shipping.',
                f"{INTENT}\nshipping",
                "<think>billing or refund?</think>shipping",
            ],
            [
                "billing",
                "",
                INTENT,
                "billing, shipping, refund or card payment",
                "Shipping or billing",
                "1. shipping\n2. billing\n3. refund",
                "- shipping\n- refund",
                "shipping/billing",
                "Not shipping.",
                "Billing. It has nothing to do with shipping.",
                "It could be shipping, and it could also be billing.",
                "<think>shipping",
                "The parcel is late. Category: billing\nIt is lost. Category: shipping",
            ],
        ),
        (
            INTENT,
            "refund",
            ["refund", "Refund: the customer wants money back."],
            ["My refund for the boots is late.", 'The message "My refund for the boots is late" is about billing.'],
        ),
        (INTENT, "billing", ["billing"], ["billing, shipping", "shipping"]),
        (INTENT, "card payment", ["Card payment"], ["card", "refund or card payment"]),
        (BULLETS, "card_arrival", ["card_arrival", "Card arrival"], ["lost_card", "card_arrival\ncard_payment"]),
        (LETTERED, "A", ["A", "A) cod", "(a)", "The answer is A.", "A is right"], ["B, a cow", "A cow: B", "A or B"]),
        (LETTERED, "B", ["B, which is a cow"], ["A", LETTERED]),
        ("Say red or blue.\nSky: the colour is blue\nSea:", "blue", ["The colour is blue"], ["The colour is red"]),
        ("Is it red or blue?", "red", ["Red.", "It is red, not blue."], ["Blue", "Is it red or blue?", "red or blue"]),
        ("Which is bigger, the Sun or the Moon?", "Sun", ["The Sun is bigger than the Moon."], ["The Moon."]),
        ("Is ice cold? Say yes or no.", "yes", ["Yes, there is no doubt."], ["No.", "yes or no"]),
        ("Is ice hot? Say yes or no.", "no", ["No, it is not."], ["Yes. There is no doubt."]),
        ("Rate it positive or very positive.", "positive", ["positive"], ["very positive"]),
        ("The ship left Oban. From where did it sail?", "Oban", ["It left Oban."], ["Hull", "Not Oban."]),
        ("What is the capital of France?", "Paris", ["It is PARIS."], ["Parisian", "Not Paris"]),
        (
            "What is the capital of France?",
            "Paris",
            ["Lyon is not the capital. Paris is."],
            ["Paris isn't the capital"],
        ),
        ("Name France's capital.", "Paris", ["Paris is not the largest of them."], ["Paris is not the answer."]),
        ("Which city is not the capital?", "Lyon", ["Lyon is not the capital."], ["Paris"]),
        ("Which of them is wrong?", "Lyon", ["Lyon is not correct."], ["Paris"]),
        ("What is 17 + 25?", "42", ["41 is not right, it is 42"], ["42 is not the answer"]),
        ("How many moons has the Earth?", "1", ["1 moon"], ["1 million", "The answer is 1 thousand"]),
        ("How many live there?", "1500000", ["About 1.5 million.", "1,500 thousand"], ["1.5", "1.5 billion"]),
        ("How many live there, in millions?", "67", ["67 million"], ["67 billion"]),
        ("How many?", "2300000", ["2 million 300 thousand"], ["2 million or 2.3 million", "2 or 2.3 million"]),
        ("How many?", "500", ["5 hundred"], ["5 hundred thousand"]),
        ("How many?", "2 million", ["About 2 million."], ["2 billion"]),
        (
            "Solve it.",
            "3",
            [r"\frac{5+1}{2} = 3"],
            [r"\boxed{\frac{3\pi}{4}}", r"\frac{\sqrt{2}}{3}", "3.5 is not right"],
        ),
        ("Which blood type?", "A-", ["A- is the blood type."], ["A is the blood type."]),
        ("Which blood type?", "A", ["A is the blood type."], ["A- is the blood type."]),
        ("What's the capital of France?", "Paris", ["**Paris** is."], ["**Paris** is not the capital."]),
        ("Judge the claim that 2+2=5.", "not correct", ["That is not correct."], ["That is correct."]),
        ("Which drug should be avoided?", "aspirin", ["Aspirin is not the right choice."], ["Ibuprofen"]),
        ("What is its area?", "25", ["It is 25 m^2.", "25 cm\u00b2", r"$25 \text{ m}^{2}$"], ["25x^2"]),
        ("How many?", "2", ["**2** moons"], ["**2** million", "25 m\u00b2"]),
        ("Which new city?", "New York", ["New York"], ["York"]),
        ("Which language has templates?", "C++", ["c++."], ["C", "C#"]),
        ("Which grade?", "A+", ["A+", "It gets an **A+**."], ["A", "A-"]),
        ("Which blood type?", "O", ["Type O.", "An O-type"], ["O+", "O\N{MINUS SIGN}"]),
        ("Solve it for x.", "2", ["x = 4/2 = 2", "x^2 = 4, so it is 2"], ["The answer is 1/2", "10^2", "1e2", "x^2"]),
        ("Solve it for x.", "2", ["6 / 3 is 2"], [r"It is $\frac{1}{2}$", "It is 1 / 2", "\u00bd", "Of 2 pies, 1/2"]),
        ("Which letter?", "A", ["A- Paris"], ["It is A-", "She got an A- in it."]),
        ("Rate it from 1 to 5.", "4", ["4/5"], ["1/4"]),
        ("Which sign?", ">", ["It is >"], ["<"]),
        ("What is 17 + 25?", "42", ["17 + 25 = 42", "42.0"], ["142", "42 or 43", "-42", "42 is wrong, it is 41"]),
        ("What is 12 + 0?", "12", ["12 + 0 = 12"], ["What is 12 + 0?", "13"]),
        ("Which is larger, 17 or 25?", "25", ["25 is larger than 17."], ["17 is larger than 25.", "17 or 25"]),
        ("Rate it from 1 to 5.", "5", ["5", "5 out of 5"], ["4 out of 5", "1/5", "From 1 to 5, I can't say."]),
        (
            "Is 9 prime?",
            "no",
            ["No", "no it is not"],
            ["I have no idea.", "Yes, there is no doubt.", "Yes. No other is."],
        ),
        ("Is 7 prime?", "yes", ["7 has no other divisors, so yes."], ["No"]),
        (LETTERED, "A", ["Option A seems right"], ["A) cod\nB) cow\nC) hen", "A. cod is wrong. The fish is B."]),
        (f"{LETTERED} D) eel", "D", ["I'd say D."], ["I'd rather not say."]),
        ("When?", "2024-03-04", ["On 2024-03-04."], ["2024-04-03"]),
        ("Whose address?", "jo.li@example.org", ["jo.li@example.org"], ["li.jo@example.org"]),
        ("Is it spam or not spam?", "spam", ["Spam."], ["Non-spam", "No spam", "not spam"]),
        ("Is it spam or not spam?", "not spam", ["It is not spam."], ["spam"]),
        ("Say positive or negative.", "positive", ["It is **positive**. Nothing negative."], ["not very positive"]),
        (INTENT, "refund", [], ["This isn't related to refund.", "I cannot refund that, sorry."]),
        ("How is it?", "safe", ["It is safe."], ["Not entirely safe"]),
        ("Which capital?", "Paris", ["Paris, France"], ["London, Paris, Rome or Berlin."]),
        ("What is the change?", "5", ["$5", "10 - $5 = $5"], ["-$5", "negative 5", ".5"]),
        ("What is 5 * 5 - 20?", "5", ["5*5 = 25, and 25 - 20 = 5"], ["5*5 = 25"]),
        ("He has 3 boxes of 4, and eats 8.", "4", ["3*4=12, 12-8=4. He has 4 left."], ["3*4=12"]),
        ("What is 17 + 25?", "42", ["42\n\nHere is how: 10+20=30, 7+5=12"], ["41\n\nOr else 42"]),
        ("Invoice 1042: 250 EUR. The total?", "250", ["The total is 250 EUR for invoice 1042."], ["1042"]),
    ],
)
def test_a_reply_is_right_only_if_it_commits_to_the_expected_answer(prompt, expect, right, wrong):
    assert [reply for reply in right if not is_right(prompt, expect, reply)] == []
    assert [reply for reply in wrong if is_right(prompt, expect, reply)] == []


@pytest.mark.parametrize(
    ("match", "expect", "right", "wrong"),
    [
        ("exact", "OK", [" OK\n", "<think>hm</think>OK"], ["OK.", "ok", "It is OK"]),
        ("number", "1,250.5", ["It costs $1250.50."], ["1250", "none"]),
        ("number", "3,5", ["3.5", "3,5"], ["35"]),
        ("number", "-4", ["It is \N{MINUS SIGN}4"], ["4"]),
        ("regex", r"^\d{3}-[A-Z]+$", ["123-AB"], ["x 123-AB", "123-ab"]),
    ],
)
def test_the_other_kinds_of_match(match, expect, right, wrong):
    assert [is_right("Well?", expect, reply, match) for reply in right + wrong] == [r in right for r in right + wrong]


def test_labels_that_no_prompt_lists_are_known_from_the_file():
    questions = [asked(f"Message {n}", label) for n in range(4) for label in ("positive", "very positive", "bad")]
    scores = [Scorer(questions).score(questions[0], r) for r in ("Positive!", "very positive", "positive or bad")]
    assert [(score.is_right, score.answer) for score in scores[:2]] == [(True, "positive"), (False, "very positive")]
    assert not scores[2].is_right


@pytest.mark.parametrize("copies", [1, 4])
def test_a_fact_may_be_quoted_from_the_prompt_but_not_with_the_other_facts(copies):
    log = "The Seal sailed to Hull. The Heron sailed to Cork."
    both = [asked(f"{log} Where is the {s}?", port) for s, port in (("Seal", "Hull"), ("Heron", "Cork"))]
    replies = ("The Seal sailed to Hull.", "The Heron sailed to Cork.", log)
    assert [Scorer(both * copies).score(both[0], reply).is_right for reply in replies] == [True, False, False]


def test_a_spreadsheet_and_json_lines_give_the_same_questions(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    rows = [{"prompt": "2; 2?", "expect": 4, "match": "number"}, {"messages": chat, "expect": "hello"}]
    (tmp_path / "q.jsonl").write_text("\n\n".join(map(json.dumps, [*rows, rows[0]])))
    quoted = json.dumps(chat).replace('"', '""')
    (tmp_path / "q.csv").write_text(
        f'Tests\n\nPrompt;Messages;Expect;Match\n"2; 2?";;4;Number\n;;;\n;"{quoted}";hello;\n'
    )
    for name in ("q.jsonl", "q.csv"):
        read = [(q.messages, q.expect, q.match) for q in read_questions(tmp_path / name)]
        assert read == [([{"role": "user", "content": "2; 2?"}], ["4"], "number"), (chat, ["hello"], "words")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a"}, "needs `prompt` or `messages`, and `expect`"),
        ({"prompt": "a", "expect": " "}, "expect: write text"),
        ({"prompt": "a", "expect": "b", "match": "exakt"}, "Did you mean 'exact'"),
        ({"prompt": "a", "expect": "4 kg", "match": "number"}, "not a number"),
        ({"prompt": "a", "expect": "(", "match": "regex"}, "not a valid regular expression"),
        ({"prompt": "a", "expect": "b|", "match": "regex"}, "no answer could be wrong"),
        ({"prompt": "a", "expect": ["b", "c"], "match": "exact"}, "takes one value"),
        ({"question": "a", "choices": ["b"], "answer": 0}, "`choices` would not reach the model"),
        ({"messages": [{"role": "usr", "content": "a"}], "expect": "b"}, "Did you mean 'user'"),
        ({"messages": "a", "expect": "b"}, "a list of turns"),
        ({"messages": [{"role": "assistant", "content": "b"}], "expect": "b"}, "Move that answer"),
        ({"prompt": "a", "messages": [{"role": "user", "content": "a"}], "expect": "b"}, "Keep one"),
    ],
)
def test_a_bad_question_is_named_with_its_line(tmp_path, row, cause):
    (tmp_path / "q.jsonl").write_text(f'{{"prompt": "a", "expect": 0}}\n{json.dumps(row)}\n')
    with pytest.raises(BadInput, match=f"line 2: .*{cause}"):
        read_questions(tmp_path / "q.jsonl")


@pytest.mark.parametrize(("rows", "cause"), [(0, "no questions"), (MAX_QUESTIONS + 1, "limit of 10,000")])
def test_too_few_or_too_many_questions(tmp_path, rows, cause):
    (tmp_path / "q.csv").write_text("prompt,expect\n" + "a,b\n" * rows)
    with pytest.raises(BadInput, match=cause):
        read_questions(tmp_path / "q.csv")

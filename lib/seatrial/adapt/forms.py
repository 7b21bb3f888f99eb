"""The forms of training data that are not chats to learn from, each named by the keys that give it away."""

from collections.abc import Collection
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.models.chat_turns import Unusable

COLUMN_FLAGS = "--prompt-column and --answer-column"
REFUSED = {
    "dpo_pair": (
        {"chosen", "rejected"},
        f"a DPO preference pair. To learn only the chosen answers, name them with {COLUMN_FLAGS}",
    ),
    "stepwise_labels": ({"completions", "labels"}, "stepwise supervision, which trains a reward model"),
    "rl_prompt": ({"reward_model"}, "a prompt for reinforcement learning, with no answer to learn"),
    "segments": ({"segments"}, "axolotl's template-free segments, which have no turns"),
    "token_ids": ({"input_ids"}, "already tokenized. Give the conversations that it was made from"),
}


def refused_form(keys: Collection[str]) -> Unusable | None:
    found = (Unusable(f"it is {what}", name) for name, (marks, what) in REFUSED.items() if marks <= set(keys))
    return next(found, None)


def unknown_form(keys: Collection[str]) -> Unusable:
    if refused := refused_form(keys):
        return refused
    if set(keys) == {"text"}:
        return Unusable("it is plain text, with no prompt and answer", "plain_text")
    named = f"its keys are {', '.join(keys):.200}" if keys else "it has no keys"
    return Unusable(f"it is not a conversation: {named}. Give `messages`, or {COLUMN_FLAGS}", "unknown_form")


class ClassNumbers:
    """Beside named columns, a `label` of 0 is the first class, as in `text,label,label_text`, not a rejected answer."""

    def __init__(self, columns: tuple[str, str] | None) -> None:
        self._answer_column = columns[1] if columns and "label" not in columns else None
        self._answers_of_zero: set[str] = set()

    def without_number(self, item: Any, place: str, ignored: set[str]) -> Any:
        if not (self._answer_column and isinstance(item, dict) and (label := str(item.get("label"))).isdigit()):
            return item
        self._answers_of_zero |= {str(item.get(self._answer_column))} if label == "0" else set()
        if len(self._answers_of_zero) > 1:
            raise BadInput(
                f"{place}: different answers have the `label` 0, so it may mark rejected ones. "
                "If it does, write it as true or false. If not, rename that column."
            )
        ignored.add("label")
        return {key: value for key, value in item.items() if key != "label"}

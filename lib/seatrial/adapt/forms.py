"""The forms of training data that are not chats to learn from, each named by the keys that give it away."""

import re
from collections.abc import Collection
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.models.chat import PAIRS
from seatrial.models.chat_turns import Unusable

COLUMN_FLAGS = "--prompt-column and --answer-column"
REFUSED = {
    "dpo_pair": (
        {"chosen", "rejected"},
        f"a DPO preference pair. If one column has the prompt, {COLUMN_FLAGS} can export the chosen answers",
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


class ClassLabels:
    """Tells a numeric `label` that is a class, as in `text,label,label_text`, from one that marks rejected answers.

    It is a class only beside columns with names of their own, and only while each number goes with one answer.
    """

    def __init__(self, columns: tuple[str, str] | None) -> None:
        self._answer_column = columns[1] if columns and columns not in PAIRS and "label" not in columns else None
        self._answers: dict[str, set[str]] = {"0": set(), "1": set(), "-1": set()}  # two at most of each

    def remove_from(self, item: Any, place: str, ignored: set[str]) -> Any:
        """Return the row without its class number."""
        if not (
            self._answer_column and isinstance(item, dict) and re.fullmatch(r"-?\d+", label := str(item.get("label")))
        ):
            return item
        if label in self._answers and len(self._answers[label]) < 2:
            self._answers[label].add(str(item.get(self._answer_column)))
        if (self._answers["0"] or self._answers["-1"]) and any(len(seen) > 1 for seen in self._answers.values()):
            raise BadInput(
                f"{place}: different answers share a numeric `label`, so it may mark rejected ones. "
                "If it does, write it as true or false. If not, rename that column."
            )
        ignored.add("label")
        return {key: value for key, value in item.items() if key != "label"}

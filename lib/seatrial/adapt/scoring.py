"""Base and adapter on the same rows, from one loaded model. Importing this needs the `train` extra."""

import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import peft
import torch

from seatrial.adapt import network
from seatrial.adapt.data import ChatRow
from seatrial.adapt.gate_rule import Pair
from seatrial.adapt.labels import Example, Labeller
from seatrial.base.errors import BadInput
from seatrial.client import logprobs
from seatrial.models import causal_lm
from seatrial.models.adapter_folder import WEIGHTS, AdapterFolder, Witness
from seatrial.models.chat_turns import Message
from seatrial.models.checkpoint import read_header
from seatrial.models.questions import Question, text_in
from seatrial.quality.scoring import Scorer
from seatrial.quality.words import words_of

WITNESSES, RIVALS = 12, 200
REPLY_TOKENS = 128
Value = TypeVar("Value")


class Paired:
    def __init__(self, base: Any, adapter: AdapterFolder, labeller: Labeller) -> None:
        self.labeller, self.tokenizer = labeller, labeller.tokenizer
        self._losses: dict[bytes, Pair] = {}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.model = peft.PeftModel.from_pretrained(base, str(adapter.path), torch_device="cpu").eval()
            held = peft.get_peft_model_state_dict(self.model, save_embedding_layers=False).keys()
            if odd := sorted(held ^ read_header(adapter.path / WEIGHTS).keys()):  # peft would go on without them
                raise ValueError(f"only one of them has {odd[0]}")
        except (RuntimeError, ValueError, TypeError) as error:
            cause = " ".join(str(error).split())[:200]
            raise BadInput(f"{adapter.path}: it does not fit this base: {cause}") from None

    def losses(self, rows: Sequence[ChatRow]) -> list[Pair]:
        """Return the losses in nats a token, one pair for each source: the rows of a source are not independent."""
        by_source: dict[str, list[Example]] = defaultdict(list)
        for row in rows:
            by_source[row.source_key] += self.labeller.examples(row)
        sums, counts = self._sums(list(by_source.values())), map(network.learnt_count, by_source.values())
        return [(base / count, adapted / count) for (base, adapted), count in zip(sums, counts, strict=True)]

    def preferences(self, rows: Sequence[ChatRow]) -> tuple[list[Pair], list[float]]:
        """Return how much likelier each answer is after its own prompt than after a similar one, and its gain."""
        firsts = list({row.source_key: row for row in reversed(rows)}.values())
        asked = [(set(words_of(" ".join(turn["content"] for turn in row.messages))), row) for row in firsts]
        chance, own, swapped = random.Random(0), [], []
        for words, row in asked:
            rivals = chance.sample(asked, min(len(asked), RIVALS))
            others = [rival for rival in rivals if rival[1].messages[-1] != row.messages[-1]]
            if others:
                other = max(others, key=lambda rival: len(rival[0] & words) / (len(rival[0] | words) or 1))[1]
                mixed = replace(other, messages=[*other.messages[:-1], row.messages[-1]])
                own.append(self.labeller.examples(row, last_only=True))
                swapped.append(self.labeller.examples(mixed, last_only=True))
        at_own = self._sums(own)
        gains = [
            (base - ours) / network.learnt_count(examples) for (base, ours), examples in zip(at_own, own, strict=True)
        ]
        return [(b[0] - a[0], b[1] - a[1]) for a, b in zip(at_own, self._sums(swapped), strict=True)], gains

    def scores(self, questions: Sequence[Question], max_tokens: int = REPLY_TOKENS) -> list[Pair]:
        """Return, for each question, 1 if the reply is right and else 0."""
        scorer, scores = Scorer(questions), []
        for question in questions:
            turns = [turn | {"content": text_in([turn])} for turn in question.messages]
            replies = self.replies(turns, max_tokens, question.tools)
            base, adapted = (float(scorer.score(question, text).is_right) for text in replies)
            scores.append((base, adapted))
        return scores

    def replies(
        self, prompt: str | Sequence[Message], max_tokens: int = REPLY_TOKENS, tools: list[Any] | None = None
    ) -> tuple[str, str]:
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        text = causal_lm.render_chat(self.tokenizer, turns, tools=tools, add_generation_prompt=True)
        asked = self.tokenizer(text, add_special_tokens=False, return_tensors="pt").to(self.model.device)
        tokens = asked["input_ids"]

        def reply() -> str:
            options = {"do_sample": False, "max_new_tokens": max_tokens, "attention_mask": torch.ones_like(tokens)}
            whole = self.model.generate(input_ids=tokens, **options)
            return str(self.tokenizer.decode(whole[0, tokens.shape[1] :], skip_special_tokens=True))

        return self._both(reply)

    def witnesses(self, rows: Sequence[ChatRow]) -> list[Witness]:
        """Find, in each of the shortest rows, the place where base and adapter differ most."""
        firsts = [self.labeller.examples(row)[0] for row in rows]
        firsts.sort(key=lambda example: int(example.learnt.argmax()))
        return [witness for example in firsts[:WITNESSES] if (witness := self._witness(example))]

    def _witness(self, example: Example) -> Witness | None:
        size = int(example.learnt.argmax()) + 64  # so that it fits a small lane's context
        example = Example(example.tokens[:size], example.learnt[:size])
        with torch.no_grad():
            base, adapted = self._both(lambda: network.learnt_logits(self.model, [example])[0].softmax(-1))
        # Engines print markers in ways of their own, so a place where one is likely would prove nothing.
        gaps = (base - adapted).abs().sum(-1) - 2 * (base + adapted)[
            :, sorted(self.labeller.markers & set(range(base.shape[1])))
        ].sum(-1)
        if not gaps.isfinite().all():
            return None
        place = int(gaps.argmax())
        tokens = example.tokens[: example.learnt.nonzero()[0][place]].tolist()
        return Witness(tokens=tokens, base=self._top(base[place]), adapter=self._top(adapted[place]))

    def _top(self, shares: torch.Tensor) -> logprobs.Top:
        top: logprobs.Top = defaultdict(float)
        for share, token in zip(*(tensor.tolist() for tensor in shares.topk(logprobs.TOP)), strict=True):
            top[self.tokenizer.decode([token])] += share
        return top

    def _sums(self, groups: Sequence[Sequence[Example]]) -> list[Pair]:
        def key(example: Example) -> bytes:
            return example.tokens.tobytes() + example.learnt.tobytes()

        new = {key(example): example for group in groups for example in group if key(example) not in self._losses}
        base, adapted = self._both(lambda: network.scored(self.model, list(new.values())))
        self._losses.update(zip(new, zip(base, adapted, strict=True), strict=True))
        pairs = [[self._losses[key(example)] for example in group] for group in groups]
        return [(sum(pair[0] for pair in group), sum(pair[1] for pair in group)) for group in pairs]

    def _both(self, measure: Callable[[], Value]) -> tuple[Value, Value]:
        with self.model.disable_adapter():
            base = measure()
        return base, measure()

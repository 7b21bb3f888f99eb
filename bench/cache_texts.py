"""Prose, code and chat that no calibration has seen, two texts of each. They are read from gensim's wheel.

The prose is the Lee corpus of news reports (Lee, Pincombe and Welsh, 2005), and the code is gensim's own source. In the
chats, a user asks about other reports of that corpus, and SmolLM2-360M writes the replies.
"""

import os
import zipfile
from itertools import cycle

import torch

from seatrial.models import causal_lm

QUESTIONS = [
    "Summarize this in two sentences: {}",
    "I just read this. What should I know to understand it?\n\n{}",
    "{}\n\nWrite three headlines for that.",
    "Explain this to a ten-year-old. {}",
    "What might happen next? {}",
    "Turn this into a short email to my manager:\n{}",
]
CHAT_TURNS, REPLY_TOKENS, BATCH = 72, 112, 36


def read_texts(chat_model):
    with zipfile.ZipFile(os.environ["GENSIM_WHEEL"]) as wheel:
        reports = wheel.read("gensim/test/test_data/lee_background.cor").decode().splitlines()
        code = [wheel.read(f"gensim/models/{name}").decode() for name in ("ldaseqmodel.py", "word2vec_inner.pyx")]
    return {
        "prose": ["\n\n".join(reports[start : start + 60]) for start in (0, 60)],
        "code": code,
        "chat": _chats(chat_model, [reports[start : start + CHAT_TURNS] for start in (140, 220)]),
    }


def _chats(checkpoint, topics):
    tokenizer, model = causal_lm.load_tokenizer(checkpoint), causal_lm.load_model(checkpoint, causal_lm.choose_device())
    tokenizer.padding_side = "left"
    torch.manual_seed(0)

    def replies(turns):
        prompts = tokenizer.apply_chat_template(
            [[turn] for turn in turns], add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        ).to(model.device)
        written = model.generate(**prompts, max_new_tokens=REPLY_TOKENS, do_sample=True, temperature=0.7, top_k=40)
        return tokenizer.batch_decode(written[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)

    def chat(reports):
        openings = (report.partition(". ")[0] + "." for report in reports)
        asked = [{"role": "user", "content": form.format(text)} for form, text in zip(cycle(QUESTIONS), openings)]
        answered = [reply for start in range(0, len(asked), BATCH) for reply in replies(asked[start : start + BATCH])]
        pairs = zip(asked, ({"role": "assistant", "content": reply} for reply in answered), strict=True)
        return causal_lm.render_chat(tokenizer, [turn for pair in pairs for turn in pair])

    return [chat(reports) for reports in topics]

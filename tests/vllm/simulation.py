"""What `kv_calibrate` simulates for the tokens that an engine has scored."""

import torch

from seatrial.kv import tap
from seatrial.kv.corpus import Window
from seatrial.kv.formats import formats
from seatrial.models import causal_lm
from seatrial.models.checkpoint import Checkpoint
from seatrial.models.scales import read_scales

CPU = torch.device("cpu")
NUDGE = 1e-6  # about what float32 loses when a sum is taken in another order


def distances(model, scales, replies):
    """Return how far each log-probability lies from the simulation's, as one tensor for each reply.

    They are given for the `engine`, the `unquantized` model, and the simulation itself with its values `nudged`.
    A reply has its `tokens`, and the `logprobs` of the last ones.
    """
    network, chance = causal_lm.load_model(Checkpoint.find(model), CPU), torch.Generator().manual_seed(0)
    round_trip = formats(read_scales(scales), CPU)["e2m3"].round_trip

    def nudged(side, values):
        return round_trip(side, values * (1 + NUDGE * torch.randn(values.shape, generator=chance)))

    def logprobs(reply, cache):
        tokens, count = reply["tokens"], len(reply["logprobs"])
        scored = list(range(len(tokens) - count - 1, len(tokens) - 1))
        return tap.run(network, Window(tokens), cache, scored).log_softmax(-1)[range(count), tokens[-count:]]

    found = {"engine": [], "unquantized": [], "nudged": []}
    for reply in replies:
        simulated = logprobs(reply, round_trip)
        found["engine"].append((torch.tensor(reply["logprobs"]) - simulated).abs())
        found["unquantized"].append((logprobs(reply, lambda _, values: values) - simulated).abs())
        found["nudged"].append((logprobs(reply, nudged) - simulated).abs())
    return found


def means(found):
    return {name: float(torch.cat(by_reply).mean()) for name, by_reply in found.items()}


def medians_at_the_start(found, tokens):
    return {name: float(torch.cat([one[:tokens] for one in by_reply]).median()) for name, by_reply in found.items()}

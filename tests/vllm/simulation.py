"""What `kv_calibrate` simulates for the tokens that an engine has scored."""

import torch

from seatrial.kv import tap
from seatrial.kv.corpus import Window
from seatrial.kv.formats import formats
from seatrial.models import causal_lm
from seatrial.models.checkpoint import Checkpoint
from seatrial.models.scales import read_scales

CPU = torch.device("cpu")


def distances(model, scales, replies):
    """Return the mean distance of the replies' log-probabilities from the simulation's, and from the unquantized's.

    A reply has its `tokens`, and the `logprobs` of the last ones.
    """
    network, found = causal_lm.load_model(Checkpoint.find(model), CPU), ([], [])
    taps = formats(read_scales(scales), CPU)["e2m3"].round_trip, lambda _, values: values
    for reply in replies:
        tokens, count = reply["tokens"], len(reply["logprobs"])
        scored = list(range(len(tokens) - count - 1, len(tokens) - 1))
        for differences, own in zip(found, taps, strict=True):
            expected = tap.run(network, Window(tokens), own, scored).log_softmax(-1)[range(count), tokens[-count:]]
            differences.append((expected - torch.tensor(reply["logprobs"])).abs())
    return tuple(float(torch.cat(differences).mean()) for differences in found)

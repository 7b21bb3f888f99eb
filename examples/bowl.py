"""The smallest trial: noisy gradient descent on x squared. Its last line is a JSON object of figures."""

import argparse
import json
import random

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, required=True)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--seed", type=int, required=True)
args = parser.parse_args()

chance, x = random.Random(args.seed), 1.0
for _ in range(args.steps):
    x -= args.lr * (2 * x + chance.gauss(0, 0.1))
print(json.dumps({"loss": x * x, "steps": args.steps}))

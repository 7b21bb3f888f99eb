"""Keeping secrets, and whatever has no value, out of a lane's flags and variables."""

import re

from seatrial.base.masking import secrets_in
from seatrial.base.secrets import API_KEY, known_values, secret, secrets_file
from seatrial.engines.lane_draft import CommandFlags, GivenFlag, LaneDraft
from seatrial.init.secret_signs import is_secret_name, is_secret_variable, looks_random, looks_secret
from seatrial.init.variables import NAME, PLACEHOLDER, holds_secret_variable

SERVER_KEYS = ("api-key", "api-key-file", "VLLM_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE")
SET_THE_KEY = f"the gateway holds the key. Set {API_KEY} to the one that clients send, or the server will have none"
HUB_TOKEN_FLAGS = ("hf-token", "hft")
MIN_TELLING_CHARS = 12  # a shorter secret, such as `local`, may be an ordinary word of other values
OWN_CACHE = re.compile(
    r"HF_(HOME|HUB_CACHE|HUB_OFFLINE|ENDPOINT)|HUGGINGFACE_HUB_CACHE|TRANSFORMERS_(CACHE|OFFLINE)|LLAMA_CACHE"
)


def secrets_of(flags: CommandFlags, env: dict[str, str]) -> set[str]:
    """Return the values that are known to be secrets, so that none gets through under another name."""
    values = {
        value
        for flag in flags.flags
        if flag.name in HUB_TOKEN_FLAGS or is_secret_name(flag.name)
        for value in flag.values
    }
    values |= {value for name, value in env.items() if is_secret_variable(name, value)} | known_values()
    return {value for value in values if len(value) >= MIN_TELLING_CHARS}


def clean_flags(flags: CommandFlags, env: dict[str, str], lane: LaneDraft, known: set[str]) -> None:
    """Remove each flag that holds a secret or lacks a value. The hub's token becomes a variable."""
    if token := flags.take(*HUB_TOKEN_FLAGS):
        env["HF_TOKEN"] = "".join(token.values) or "given"
    lane.not_carried += flags.leave_out(dict.fromkeys(SERVER_KEYS, SET_THE_KEY))
    flags.leading = flags.leading[:1] + _with_values(flags.leading[1:], lane)
    kept = []
    for given in flags.flags:
        flag = GivenFlag(given.written, (*given.values[:1], *_with_values(list(given.values[1:]), lane)))
        if flag.values and (is_secret_name(flag.name) or any(_holds_secret(value, known) for value in flag.values)):
            lane.not_carried.append(f"{flag.written}: its value is a secret, which a shape cannot hold")
        elif unknown := PLACEHOLDER.search("".join(flag.values)):
            lane.not_carried.append(f"{flag.written}: {unknown[1]} has no value")
            lane.to_supply.append(f"{flag.written}: the value of {unknown[1]}. Set it, and run init again")
        else:
            kept.append(flag)
    flags.flags = kept


def add_environment(env: dict[str, str], lane: LaneDraft, known: set[str]) -> None:
    """Give the lane its `env` and its `secrets`."""
    secrets, of_cache = [], []
    for name, value in env.items():
        if name in SERVER_KEYS:
            lane.not_carried.append(f"{name}: {SET_THE_KEY}")
        elif not re.fullmatch(NAME, name):
            lane.not_carried.append("a variable whose name is not valid. Write each as NAME=value")
        elif is_secret_name(name) and not value and not secret(name):
            lane.notes.append(f"{name} was optional, and is not set. If the lane needs it, add it to `secrets`")
        elif (
            is_secret_variable(name, value)
            or _holds_secret(value, known)
            or looks_random(value)
            or secrets_in({name: value})
        ):
            secrets.append(name)
        elif OWN_CACHE.fullmatch(name):
            of_cache.append(name)
        elif unknown := PLACEHOLDER.search(value):
            lane.not_carried.append(f"{name}: {unknown[1]} has no value")
        else:
            lane.set(f"env.{name}", value)
    if of_cache:
        lane.not_carried.append(f"{', '.join(of_cache)}: Seatrial downloads models into its own cache, before the boot")
    if secrets:
        lane.set("secrets", secrets)
    lane.to_supply += [
        f"the secret {name}: export it, or put it in {secrets_file()}" for name in secrets if not secret(name)
    ]


def _with_values(words: list[str], lane: LaneDraft) -> list[str]:
    """Drop the words that are only a variable with no value, such as $EXTRA_ARGS."""
    lane.not_carried += [f"{found[1]}: it has no value" for word in words if (found := PLACEHOLDER.fullmatch(word))]
    return [word for word in words if not PLACEHOLDER.fullmatch(word)]


def _holds_secret(text: str, known: set[str]) -> bool:
    return looks_secret(text) or holds_secret_variable(text) or any(value in text for value in known)

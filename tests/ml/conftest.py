import shutil

import pytest

from seatrial.adapt.request import TrainSettings
from seatrial.scripts.peft_train import peft_train
from tests.ml import toy

SETTINGS = TrainSettings(lr=5e-3, epochs=6, batch_size=16)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return toy.save_base(tmp_path_factory.mktemp("base"))


def write_data(folder, train):
    toy.write(folder / "train.jsonl", train)
    toy.write(folder / "heldout.jsonl", toy.task(range(200, 224)))
    toy.write(folder / "general.jsonl", toy.general(range(300, 324)))
    return folder


@pytest.fixture(scope="session")
def trained_once(base, tmp_path_factory):
    data = write_data(tmp_path_factory.mktemp("data"), toy.task(range(100, 196)) + toy.general(range(100, 164)))
    peft_train(base, data, data / "adapter", SETTINGS)
    return data


@pytest.fixture
def trained(trained_once, tmp_path):
    """A folder of data with a good adapter in it."""
    return shutil.copytree(trained_once, tmp_path / "data")

"""Which packaged config `captioner train` selects without `--config`, and what flags change."""

import json
from unittest.mock import Mock

import pytest

from captioner.config import Data
from captioner.errors import InputError
from captioner.settings import flatten
from captioner.training import recipe
from tests.tiny import get_cli_error


@pytest.fixture
def parse_command(scenes, tmp_path, monkeypatch):
    """Returns a function from flags to the config and workdir that `captioner train` would use."""
    monkeypatch.chdir(tmp_path)
    resolve = Mock(side_effect=InputError)
    monkeypatch.setattr("captioner.cli.train.resolve_config", resolve)

    def parse_flags(*flags):
        resolve.reset_mock()
        get_cli_error("train", f"--config.data.annotations={scenes}", *flags)
        return resolve.call_args.args

    return parse_flags


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("seed", 2),
        ("xe.learning_rate", 0.5),
        ("xe.select_by", "loss"),
        ("scst.epochs", 1),
        ("polish.epochs", 2),
        ("data.first_train", 40),
    ],
)
def test_a_flag_changes_only_its_setting(parse_command, setting, value):
    default_config, default_directory = parse_command()
    config, directory = parse_command(f"--config.{setting}={value}")
    assert default_config.model.is_pretrained
    assert flatten(config) == flatten(default_config) | {setting: value}
    assert directory == default_directory


def test_an_epochs_flag_keeps_the_pretrained_model_and_overrides_epochs_if_few(parse_command):
    expected = flatten(parse_command()[0]) | {"xe.epochs": 1, "xe.epochs_if_few": 0}
    assert flatten(parse_command("--config.xe.epochs", "1")[0]) == expected


@pytest.mark.parametrize("flag", ["model.size=64", "model.kind=m2", "data.encoder=patches"])
def test_a_setting_that_a_pretrained_model_lacks_selects_small(parse_command, flag):
    config, directory = parse_command(f"--config.{flag}")
    assert not config.model.is_pretrained
    assert directory.name == "small"


def test_an_existing_run_keeps_its_recipe(parse_command, scenes, tmp_path):
    record = {"format_version": 3, "settings": {"model.kind": "transformer"}}
    record["sources"] = {"data.annotations": str(scenes)}
    (tmp_path / "runs/small").mkdir(parents=True)
    (tmp_path / "runs/small/settings.json").write_text(json.dumps(record))
    assert not parse_command("--config.xe.epochs=1")[0].model.is_pretrained
    assert not parse_command("--workdir=runs/small")[0].model.is_pretrained
    assert parse_command("--workdir=runs/new")[0].model.is_pretrained
    assert recipe.find_existing_recipe(Data(annotations="other.json"), None) is None


@pytest.mark.parametrize(
    ("captions", "expected"),
    [
        ([f"{index} cats" for index in range(240)], True),
        ([f"{index}只猫" for index in range(240)], False),
        ([f"{index % 150} cats" for index in range(240)], False),
        ([f"{index} cats" for index in range(10_000)], False),
    ],
    ids=["few", "not_ascii", "repetitive", "many"],
)
def test_only_few_distinct_english_captions_prefer_the_pretrained_model(captions, expected):
    assert recipe.prefers_pretrained([[caption] for caption in captions]) == expected

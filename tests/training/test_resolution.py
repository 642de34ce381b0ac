import json

import numpy as np
import pytest

from captioner import config as configs
from captioner.metrics import Corpus
from captioner.metrics.scorer import Scorer
from captioner.settings import override
from captioner.training import stage_graph
from captioner.training.resolution import (
    LONG_CAPTION_WORDS,
    adapt_config_to_data,
    resolve_config,
)


def resolve_small(run_directory, changes=(), word_count=10, image_count=50):
    config = override(configs.load("small"), {"data.annotations": "a.json"} | dict(changes))
    config = resolve_config(config, run_directory)
    references = [["word " * word_count]] * image_count
    return adapt_config_to_data(config, stage_graph.sort_stages(config), references)


def write_record(run_directory, settings, started_stages):
    record = {"format_version": 3, "settings": settings, "sources": {}}
    (run_directory / "settings.json").write_text(json.dumps(record))
    for name in started_stages:
        (run_directory / name).mkdir()


def test_small_trains_longer_on_few_images_unless_epochs_is_given(tmp_path):
    assert resolve_small(tmp_path).xe.epochs == 36
    assert resolve_small(tmp_path, {"xe.epochs": 12}).xe.epochs == 12
    assert resolve_small(tmp_path, {"xe.few_images": 50}).xe.epochs == 12


@pytest.mark.parametrize(
    ("word_count", "xe_selector", "metric"), [(35, "cider", "cider"), (36, "loss", "rouge_l")]
)
def test_default_selector_and_reward_follow_the_caption_length(
    tmp_path, word_count, xe_selector, metric
):
    config = resolve_small(tmp_path, word_count=word_count)
    assert config.xe.select_by == xe_selector
    for stage in (config.scst, config.polish):
        assert (stage.select_by, stage.base_reward) == (metric, metric)


def test_explicit_settings_are_kept_on_long_captions(tmp_path):
    changes = {"xe.select_by": "cider", "scst.base_reward": "cider"}
    config = resolve_small(tmp_path, changes, word_count=100)
    assert (config.xe.select_by, config.scst.base_reward) == ("cider", "cider")


def test_resolution_is_idempotent(tmp_path):
    config = resolve_small(tmp_path, word_count=100)
    resolved_again = resolve_config(config, tmp_path)
    assert adapt_config_to_data(resolved_again, stage_graph.sort_stages(config), [["a"]]) == config


def test_stages_started_before_the_automatic_settings_keep_their_behavior(tmp_path):
    settings = {"xe.select_by": "cider", "scst.select_by": "cider", "polish.select_by": "cider"}
    settings |= {"data.encoder": "siglip", "scst.cider_weight": 1.0, "scst.standardise": True}
    write_record(tmp_path, settings, ["xe", "scst"])
    config = resolve_small(tmp_path, {"scst.standardise": True}, word_count=100)
    assert config.xe.select_by == config.scst.select_by == config.scst.base_reward == "cider"
    assert not config.scst.is_grpo
    assert config.polish.select_by == "rouge_l"


def test_a_recorded_plugin_name_is_never_adopted(tmp_path):
    write_record(tmp_path, {"xe.select_by": "plugin.py:score"}, ["xe"])
    assert resolve_small(tmp_path).xe.select_by == "cider"


def test_cider_at_the_long_caption_threshold_halves_for_a_length_error_of_a_fifth():
    words = [f"word{index}" for index in range(LONG_CAPTION_WORDS)]
    scorer = Scorer(Corpus([0, 1], [[" ".join(words)], ["other"]]), ["cider"])
    prefix_length = round(0.8 * len(words))
    full_score, prefix_score = scorer.score_sentences(
        [0, 0], [" ".join(words), " ".join(words[:prefix_length])]
    )[0]
    cosine = np.mean([((prefix_length - n) / (len(words) - n)) ** 0.5 for n in range(4)])
    assert prefix_score / full_score / cosine == pytest.approx(0.5, abs=0.01)

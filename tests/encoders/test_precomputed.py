import json

import numpy as np
import pytest

from captioner.cli.main import main
from captioner.encoders import precomputed
from tests.tiny import make_tiny_flags

ENCODER = precomputed.encoder(4, 3)


def test_read_prepends_mean_and_pads_with_nan(tmp_path):
    np.savez(tmp_path / "a.npz", feat=[[1, 2, 3], [3, 4, 5]], boxes=np.zeros((2, 4)))
    expected = [[2, 3, 4], [1, 2, 3], [3, 4, 5], [np.nan] * 3, [np.nan] * 3]
    np.testing.assert_array_equal(ENCODER.read(tmp_path / "a.npz"), expected)


def test_cut_regions_truncates_before_averaging(tmp_path):
    np.save(tmp_path / "a.npy", [[1], [3], [50]])
    assert precomputed.encoder(2, 1, cut=True).read(tmp_path / "a.npy").tolist() == [[2], [1], [3]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((2, 5))}, "data.features is 3"),
        ({"x": np.ones((5, 3))}, "data.regions is 4"),
        ({"x": np.ones((0, 3))}, "0 regions"),
        ({"x": np.full((2, 3), np.nan)}, "not finite"),
        ({"a": np.ones((2, 3)), "b": np.ones((2, 3))}, "one must be named features"),
        ({"x": np.array([{}, {}, {}])}, "not a NumPy array of numbers"),  # never unpickled
    ],
)
def test_invalid_array_has_an_error_message(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    assert message in ENCODER.problem(tmp_path / "a.npz")


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_a_model_learns_from_a_varying_number_of_regions(tmp_path, capsys):
    rng, images = np.random.default_rng(0), []
    for index in range(60):
        regions = rng.normal(3 * (index % 2), 0.3, (rng.integers(1, 5), 3))
        np.save(tmp_path / f"{index}.npy", regions)
        split = "train" if index < 50 else "val" if index < 55 else "test"
        caption = ["it is very low", "a rather high one"][index % 2]
        images.append(
            {
                "filename": f"photo{index}.jpg",
                "cocoid": index,
                "split": split,
                "sentences": [caption],
            }
        )
    (tmp_path / "data.json").write_text(json.dumps({"images": images}))
    settings = ["data.encoder=precomputed", "data.regions=4", "data.features=3", "model.kind=m2"]
    settings += ["xe.batch_size=1", "xe.save_every=100", "xe.feature_dropout=0", "scst.epochs=0"]
    settings += ["sweep.beam_sizes=1", "sweep.alphas=0.7"]
    flags = [
        *make_tiny_flags(tmp_path / "data.json"),
        *(f"--config.{setting}" for setting in settings),
    ]
    main(["train", *flags, f"--workdir={tmp_path}/run"])
    capsys.readouterr()
    arrays = [f"{tmp_path}/{index}.npy" for index in (58, 59)]
    main(["eval", "caption", f"--checkpoint={tmp_path}/run/xe", *arrays])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split("\t")[1] for line in lines] == ["it is very low", "a rather high one"]

import jax
import numpy as np

from captioner import checkpoints
from captioner.cli.main import main
from captioner.evaluation.attention import compute_attention_maps
from captioner.evaluation.decoder import Decoder
from tests.tiny import get_cli_error


def test_attention_maps_equal_the_attention_of_incremental_decoding(trained_stage, scenes):
    decoder, image_path = Decoder.of(checkpoints.load(trained_stage)), scenes.parent / "0.png"
    tokens = [2, 5, 3]

    @jax.jit
    def compute_cumulative_attention(decoder, features):
        space = decoder.build_search_space(features)
        state, maps = space["layout"].tile(space["state"], 1), []
        for position, token in enumerate([space["bos"], *tokens[:-1]]):
            _, state = space["step"](state, np.array([[token]]), position)
            maps.append(state.cumulative_attention[0, 0, 1:].reshape(4, 4))
        return maps

    expected = compute_cumulative_attention(decoder, decoder.load_features([image_path])[:])
    actual = compute_attention_maps(decoder, image_path, tokens).cumsum(axis=0)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_draw_flag_writes_a_png_and_refuses_to_overwrite_it(trained_stage, scenes, tmp_path):
    image_path = str(scenes.parent / "7.png")
    command = ["eval", "caption", f"--checkpoint={trained_stage}", f"--draw={tmp_path}", image_path]
    main(command)
    assert (tmp_path / "1-7.png").read_bytes().startswith(b"\x89PNG")
    assert "1-7.png exists" in get_cli_error(*command)

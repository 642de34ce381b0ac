import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from captioner.models.packing import make_training_rows, pack_captions
from captioner.models.vocabulary import EOS

CAPTIONS = st.lists(st.integers(1, 9), min_size=1, max_size=6)


@given(st.lists(st.lists(CAPTIONS, min_size=1, max_size=20), min_size=1, max_size=5))
def test_rows_contain_every_caption_once_with_its_image_index(captions_by_image):
    rows, unpacked = make_training_rows(captions_by_image, 10), [[] for _ in captions_by_image]
    assert rows.lengths.sum(axis=1).max() <= rows.packed_length
    for image_index, tokens, lengths in zip(rows.images, rows.tokens, rows.lengths, strict=True):
        unpacked[image_index] += [
            caption[:length].tolist()
            for caption, length in zip(tokens, lengths, strict=True)
            if length
        ]
    assert unpacked == captions_by_image


def test_pack_starts_each_caption_with_bos_and_skips_empty_ones():
    packed = pack_captions(
        np.array([[[5, 6, EOS], [9, 9, 9], [7, EOS, 9]]]), np.array([[3, 0, 2]]), 7, EOS
    )
    assert packed.token_mask[0].tolist() == [True] * 5 + [False] * 2
    assert packed.inputs[0, :5].tolist() == [EOS, 5, 6, EOS, 7]
    assert packed.targets[0, :5].tolist() == [5, 6, EOS, 7, EOS]
    assert packed.positions[0, :5].tolist() == [0, 1, 2, 0, 1]
    assert packed.segment_ids[0, :5].tolist() == [0, 0, 0, 2, 2]
    assert packed.sum_by_caption(np.arange(1, 8)[None], 3).tolist() == [[6, 0, 9]]

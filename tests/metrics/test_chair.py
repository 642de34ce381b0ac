import json
import re

import pytest

from captioner import metrics
from captioner.data.readers import read_references, read_results
from captioner.errors import InputError
from captioner.metrics import Corpus
from captioner.metrics.chair import Lexicon
from captioner.metrics.scorer import Scorer
from captioner.metrics.tokenizer import tokenize

SYNONYMS = """person, man, woman, child, baby, adult, passenger
dog, puppy
hot dog
bear
teddy bear
elephant
train
bus
chair, seat
toilet
knife
mouse
oven, stove, stove top oven
wine glass
"""
OBJECTS = {"7": ["dog"], "8": ["toilet"], "9": []}
INSTANCES = {
    "images": [{"id": i, "file_name": f"photo{i}.jpg"} for i in (7, 8, 9)],
    "annotations": [{"image_id": i, "category_id": c} for i, c in ((7, 18), (7, 18), (8, 70))],
    "categories": [{"id": 18, "name": "dog"}, {"id": 70, "name": "toilet"}],
}
REFERENCES = [["A man and his pet."], ["A small room."], ["A field."]]
CAPTIONS = ["A woman with two puppies.", "A bear and a bear on a toilet.", "Grass."]


@pytest.fixture
def make_scorer(tmp_path):
    def build_scorer(objects=OBJECTS, ids=(7, 8, 9), synonyms=SYNONYMS, names=("chair",)):
        (tmp_path / "objects.json").write_text(json.dumps(objects))
        (tmp_path / "synonyms.txt").write_text(synonyms)
        files = {"objects": tmp_path / "objects.json", "synonyms": tmp_path / "synonyms.txt"}
        return Scorer(Corpus(ids, REFERENCES), names, files)

    return build_scorer


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("Women, children and people; a man's puppies.", "person,person,person,person,dog"),
        ("knives, mice, buses, busses and wine glasses", "knife,mouse,bus,bus,wine glass"),
        ("hot dogs, a teddy bear and a stove top oven", "hot dog,teddy bear,oven"),
        ("a baby elephant, adult animals and a passenger train", "elephant,train"),
        ("a baby and an elephant; a baby teddy bear", "person,elephant,person,teddy bear"),
        ("the seat of a toilet", "toilet"),
        ("a seat on the train tracks", "chair"),
        ("a dogged manager's hot, thermos", ""),
    ],
)
def test_find_mentions_returns_canonical_names(tmp_path, caption, expected):
    (tmp_path / "synonyms.txt").write_text(SYNONYMS)
    mentions = Lexicon(tmp_path / "synonyms.txt").find_mentions(tokenize(caption))
    assert ",".join(mentions) == expected


@pytest.mark.parametrize(
    ("objects", "ids"),
    [
        (OBJECTS, (7, 8, 9)),
        (OBJECTS, [f"val2014/COCO_val2014_{i:012}.jpg" for i in (7, 8, 9)]),
        (INSTANCES, (7, 8, 9)),
        (INSTANCES | {"images": [{"id": 7.0}, {"id": 8.0}, {"id": 9.0}]}, (7, 8, 9)),
        (INSTANCES, ("photo7.jpg", "photo8.jpg", "photo9.jpg")),
    ],
)
def test_chair_rates_are_equal_for_every_label_format(make_scorer, objects, ids):
    # "woman" is grounded by the reference's "man". Of five mentions, both bears are hallucinated.
    assert make_scorer(objects, ids)(CAPTIONS).corpus == {"chair_s": 100 / 3, "chair_i": 40}


def test_chair_is_negated_for_selection_and_rewards(make_scorer):
    scorer = make_scorer(names=["chair_i", "chair"])
    assert scorer.sign * scorer(CAPTIONS).corpus[scorer.column] == -40
    assert scorer.score_sentences([1, 2], CAPTIONS[1:]).tolist() == [
        [pytest.approx(-2 / 3), 0],
        [-1, 0],
    ]


def test_identity_depends_on_labels_but_not_on_file_format(make_scorer):
    def get_identity(objects):
        return make_scorer(objects).metric_metadata["chair"]["identity"]

    with_people = {"7": ["dog", "person"], "8": ["toilet", "person"], "9": []}
    swapped = {"7": ["toilet", "person"], "8": ["dog", "person"], "9": []}
    assert get_identity(OBJECTS) == get_identity(INSTANCES)
    assert len(set(map(get_identity, (OBJECTS, with_people, swapped)))) == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ids": (7, 8, 10)}, r"no labels for 1 of 3 images:\n  10\nExample id in the file: '7'"),
        ({"ids": ("7.jpg", "8.jpg", "9.jpg")}, "no labels for 3"),
        ({"objects": OBJECTS | {"9": ["unicorn"]}}, r"no entry for these labels.*\n  unicorn"),
        ({"objects": OBJECTS | {"9": "dog"}}, "must be a COCO instances file"),
        ({"objects": [1]}, "must be a COCO instances file"),
        ({"objects": INSTANCES | {"categories": []}}, "must be a COCO instances file"),
        ({"synonyms": "\n"}, "no object names"),
        ({"synonyms": SYNONYMS + "seal, puppy"}, "both 'dog' and 'seal'"),
    ],
)
def test_invalid_label_or_synonym_file_raises(make_scorer, overrides, message):
    with pytest.raises(InputError, match=message):
        make_scorer(**overrides)


def test_missing_settings_raise():
    with pytest.raises(InputError, match=r"--objects.*--synonyms"):
        metrics.score(CAPTIONS, REFERENCES, metrics=["chair"])


@pytest.mark.slow
def test_chair_matches_a_regex_reference_on_published_captions(real_data):
    directory = real_data("coco10k")
    files = {"objects": directory / "objects.json", "synonyms": directory / "synonyms.txt"}
    lines = files["synonyms"].read_text().splitlines()
    synonym_sets = [re.split(r"\s*,\s*", line.strip()) for line in lines]
    object_by_synonym = {name.lower(): names[0] for names in synonym_sets for name in names}
    longest_first = "|".join(sorted(object_by_synonym, key=len)[::-1])
    mention_pattern = re.compile(rf"(?<![\w/-])({longest_first})(?:e?s)?(?![\w/-])")
    replacements = {
        **{"men": "man", "women": "woman", "puppies": "puppy", "knives": "knife", "skies": "sky"},
        **{"ladies": "lady", "geese": "goose", "mice": "mouse", "busses": "bus", "ponies": "pony"},
        r"train tracks?|passenger(?= (train|jet|bus|plane|airplane))": "",
        r"(baby|adult)(?= (elephant|giraffe|zebra|sheep|cow|bear|bird|lamb|horse|animal))": "",
    }

    def find_mentions(text):
        text = text.lower().replace("seat", "" if "toilet" in text.lower() else "seat")
        for pattern, replacement in replacements.items():
            text = re.sub(rf"\b({pattern})\b", replacement, text)
        return [object_by_synonym[name] for name in mention_pattern.findall(text)]

    captions = read_results(directory / "puret_test.json")
    references = read_references(directory / "karpathy.json")
    labels, hallucination_masks = json.loads(files["objects"].read_text()), []
    for image, caption in captions.items():
        ground_truth = {*labels[str(image)], *find_mentions(" . ".join(references[image]))}
        hallucination_masks.append([name not in ground_truth for name in find_mentions(caption)])
    caption_rate = sum(map(any, hallucination_masks)) / len(hallucination_masks)
    mention_rate = sum(map(sum, hallucination_masks)) / sum(map(len, hallucination_masks))

    scores = metrics.score(captions, references, metrics=["chair"], **files)
    assert scores["chair_s"] == pytest.approx(100 * caption_rate)
    assert scores["chair_i"] == pytest.approx(100 * mention_rate)
    assert round(scores["chair_s"], 1) == 6.5

import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from captioner.data.readers import match_ids, read_annotations, read_references, read_results
from captioner.errors import InputError
from captioner.io.feature_arrays import MAX_FILE_BYTES

EXPECTED = {"my dog.jpg": ["A dog, asleep.", "A café"], "b.png": ["一只猫在睡觉"]}
ROWS = 'my dog.jpg,"A dog, asleep."\nmy dog.jpg,A café\nb.png,一只猫在睡觉\n'
PAIRS = [(image, caption) for image, captions in EXPECTED.items() for caption in captions]


def format_lines(template, header=""):
    return header + "".join(template.format(*pair) + "\n" for pair in PAIRS)


FILES = {
    "plain.csv": "image,caption\n" + ROWS,
    "kaggle.txt": "image,caption\n" + ROWS,
    "no header.csv": ROWS,
    "no header, reversed.tsv": format_lines("{1}\t{0}"),
    "repeated.csv": 'image,text,text\nmy dog.jpg,"A dog, asleep.",A café\nb.png,一只猫在睡觉',
    "rows.jsonlines": format_lines('{{"image_file": "{}", "description": "{}"}}'),
    "nested.jsonl": format_lines('{{"id": 0, "data": {{"image": "{}", "caption": "{}"}}}}'),
    "objects by id.json": json.dumps({i: {"caption": c, "tags": []} for i, c in EXPECTED.items()}),
    "no header, trailing delimiter.tsv": format_lines("{}\t{}\t"),
    "excel.csv": "\ufeff"
    + format_lines("{};{};", "sep=;\nFile Name;CAPTION;\n").replace("\n", "\r\n"),
    "old mac.csv": ("image,caption\n" + ROWS).replace("\n", "\r"),
    "titled.csv": "Our photos, captioned,\n\n,\n Photo , Text \n,\n" + ROWS + "\n,\n",
    "joined.csv": "image,caption\n" + ROWS.replace("b.png", "image,caption\nb.png"),
    "typed.csv": format_lines('./{}, "{}" ', "image, caption\n"),
    "pandas.csv": format_lines('7,"{1}",{0},3', ",caption,path,id\n"),
    "wide.csv": 'image,caption_1,Caption 2\nmy dog.jpg,"A dog, asleep.",A café\nb.png,一只猫在睡觉',
    "lists.csv": "image,captions\n" + "".join(f'{i},"{c}"\n' for i, c in EXPECTED.items()),
    "plain.tsv": format_lines("{}\t{}", "image\tdescription\n"),
    "results.csv": format_lines("{}| 0| {}", "image_name| comment_number| comment\n"),
    "broken row.csv": format_lines("{}| 4   {}", "image_name| comment_number| comment\n"),
    "Flickr8k.token.txt": format_lines("{}#0\t{}"),
    "tokens.csv": format_lines('{}#0,"{}"'),
    "chinese.txt": format_lines("{}#zhc#0 {}", "Captions\n\n"),
    "rows.jsonl": format_lines('{{"file_name": "{}", "text": "{}"}}'),
    "rows of lines.json": format_lines('{{"caption": "{1}", "image": "{0}"}}\n'),
    "rows.json": json.dumps([{"image": i, "captions": c} for i, c in EXPECTED.items()], indent=1),
    "by id.json": json.dumps(EXPECTED),
    "wrapped.json": json.dumps({"name": "x", "data": [{"image": i, "text": c} for i, c in PAIRS]}),
    "pycocoevalcap.json": json.dumps({i: [{"caption": c} for c in EXPECTED[i]] for i in EXPECTED}),
    "karpathy.json": json.dumps(
        {"images": [{"filename": i, "sentences": c} for i, c in EXPECTED.items()]}
    ),
    "coco.json": json.dumps(
        {
            "images": [{"id": image, "file_name": image} for image in EXPECTED],
            "annotations": [{"image_id": i, "caption": c} for i, c in PAIRS],
        }
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_all_text_formats_give_the_same_captions(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert read_references(tmp_path / name) == read_references(tmp_path) == EXPECTED
    _, examples, problems = read_annotations(tmp_path / name)
    assert [(e.file, caption) for e in examples for caption in e.captions] == PAIRS
    assert problems == []


@given(
    captions=st.lists(st.text("ab ,;|\t\"'\né\u2028#").map("x{}x".format), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;|\t"),
    newline=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    order=st.sampled_from([1, -1]),
)
def test_csv_round_trip_preserves_captions_and_line_numbers(
    tmp_path_factory, captions, delimiter, newline, quoting, encoding, order
):
    writer = csv.writer(
        text := io.StringIO(), delimiter=delimiter, lineterminator=newline, quoting=quoting
    )
    writer.writerow(["Image", "Caption"][::order])
    expected = []
    for number, caption in enumerate(captions):
        expected.append((f"{number}.jpg", (caption,), text.getvalue().count("\n") + 1))
        writer.writerow([f"{number}.jpg", caption][::order])
    (path := tmp_path_factory.mktemp("csv") / "x.csv").write_bytes(text.getvalue().encode(encoding))
    assert [(e.file, e.captions, e.location.number) for e in read_annotations(path)[1]] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"image,caption\n", "no captions in"),
        (b"image,caption\na.jpg,b\nb.jpg,caf\xe9\n", "line 3: invalid UTF-8"),
        ("image,caption\na.jpg,b\n".encode("utf-16"), "line 1: invalid UTF-8. Convert"),
        (b"a,b,c\n1,2,3\n", "has no header"),
        (
            b"image,text,comment\na.jpg,b,c\n",
            "line 1: ambiguous caption column: .* text or comment",
        ),
        (b"image,caption\n\na.jpg,A dog, asleep\n", "line 3: expected 2 cells, got 3"),
        (b"image,caption\na.jpg,b\n,c\n", "line 3: the image column is empty"),
        (b'image,caption\n1,"A dog\n2,A cat\n', "line 2: unterminated quote"),
        (b'image,caption\na.jpg,"A dog\nb.jpg,A pizza of 12"\n', "line 2: unterminated quote"),
        (b"image,caption\na.jpg," + b"x" * 10_001, "line 2: .* the limit is 10,000"),
        (b"image,caption\na.jpg," + b"x" * 10**6, "line 2: .* over the length limit"),
        (b"a.jpg#0\tA dog\tchecked\n", "line 1: expected two columns"),
        (b"a.jpg#0\tA dog\nA cat\n", "line 2: .* got 'A cat'"),
        (b'{"image": "a", "text": "b"}\n{"image": "c"', "line 2: invalid JSON"),
        (b'{"image": "a", "text": "b"}\n{"image": "c"}', "line 2: found the keys"),
        (b'[{"image": "a", "text": 5}]', "entry 1: 5 is not text"),
        (b'{"annotations": [{"image_id": 1}]}', "entry 1: 'caption' is missing"),
        (b'[{"image": ["a.jpg", "b.jpg"], "text": "c"}]', "entry 1: expected one image per row"),
        (b'[{"image": "a", "en": {"text": "b"}, "de": {"text": "c"}}]', "en.text or de.text"),
        (b'[{"image": "a", "text": {"en": "b", "de": "c"}}]', "'en', 'de'.* dotted path"),
        (b"name,title\na,b\n", "has no header"),
        (b"name,what it shows\na.jpg,A dog\n", "has no header"),
        (b'{"photos": []}', "no supported layout"),
        (b'{"image": ["a.jpg"], "caption": ["b"]}', "no supported layout"),
        (b'{"a.jpg": ["b", 5]}', "entry 1: 5 is not text"),
        (b"image,caption\na.jpg,\"['It's', 'b']\"", "line 2: .* malformed list"),
        (b"filepath\ttitle\na.jpg\tb\n", "Select others with --image_column and --caption_column"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_invalid_file_is_rejected_with_location_and_cause(tmp_path, content, message):
    (tmp_path / "captions").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_references(tmp_path / "captions")


def test_missing_value_markers_are_empty_captions(tmp_path):
    (tmp_path / "a.csv").write_text("image,caption\na.jpg,nan\nb.jpg\nc.jpg,#N/A\n")
    (tmp_path / "a.jsonl").write_text('{"image": "a.jpg", "caption": NaN}')
    assert read_references(tmp_path / "a.csv") == {"a.jpg": [""], "b.jpg": [""], "c.jpg": [""]}
    assert read_references(tmp_path / "a.jsonl") == {"a.jpg": [""]}


def test_file_size_limit_is_checked_before_reading(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="the limit is 1,073,741,824"):
        read_references(tmp_path / "huge.csv")


@pytest.mark.parametrize(
    "files",
    [
        {"train/metadata.csv": "a.jpg", "validation/metadata.csv": "a.jpg"},
        {"metadata.csv": "train/a.jpg,x\nvalidation/a.jpg"},
        {"train.csv": "train/a.jpg", "val2017.csv": "validation/a.jpg"},
    ],
)
def test_directory_layout_defines_splits(tmp_path, files):
    for name, rows in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"file_name,text\n{rows},x\n")
    actual = [(e.id, e.file, e.split) for e in read_annotations(tmp_path).examples]
    assert actual == [("train/a.jpg",) * 2 + ("train",), ("validation/a.jpg",) * 2 + ("val",)]


def test_ambiguous_directory_lists_the_candidates(real_data):
    with pytest.raises(InputError, match=r"(?s)Select one.*Flickr8k\.token\.txt.*captions\.txt"):
        read_references(real_data("flickr8k"))


@pytest.mark.slow
def test_flickr8k_caption_files_agree(real_data):
    names = ("Flickr8k.token.txt", "captions.txt", "flickr8kzhc.caption.txt")
    token, kaggle, chinese = (read_references(real_data("flickr8k") / name) for name in names)
    assert len(token.pop("2258277193_586949ec62.jpg.1")) == 5
    assert token == kaggle
    assert (len(token), sum(map(len, chinese.values()))) == (8091, 40455)
    assert chinese.keys() == token.keys()


@given(st.lists(st.text("ab ,'\"\\\n[]é").map("x{}x".format), min_size=2, max_size=4))
@pytest.mark.parametrize(
    "convert", [list, tuple, json.dumps, lambda items: np.array(items, object)]
)
def test_printed_caption_lists_round_trip(tmp_path_factory, convert, captions):
    with (path := tmp_path_factory.mktemp("lists") / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["image", "captions"], ["a.jpg", convert(captions)]])
    assert read_references(path) == {"a.jpg": captions}


@pytest.mark.parametrize(
    "content",
    [
        "Source\ttitle\tcaption\na.jpg\tA dog\tno\n",
        '[{"source": "a.jpg", "image": "no", "title": "A dog", "text": "no", "comment": "no"}]',
        '{"data": [{"source": "a.jpg", "title_1": "A dog"}], "version": 1}',
        '{"images": [{"source": "a.jpg", "title": ["A dog"], "sentences": ["no"]}]}',
        '{"images": [{"id": 1, "source": "a.jpg"}], '
        '"annotations": [{"image_id": 1, "title": "A dog", "caption": "no"}]}',
    ],
)
def test_column_overrides_apply_to_every_layout(tmp_path, content):
    (path := tmp_path / "a").write_text(content)
    examples = read_annotations(path, image_column="source", caption_column="title").examples
    assert [(e.file, caption) for e in examples for caption in e.captions] == [("a.jpg", "A dog")]
    with pytest.raises(InputError, match="heading"):
        read_references(path, image_column="source", caption_column="heading")


@pytest.mark.parametrize("layout", [lambda rows: rows, lambda rows: {"annotations": rows}])
def test_vizwiz_flagged_captions_are_skipped_and_counted(tmp_path, capsys, layout):
    flags = [(1, False, False), (1, True, False), (1, False, True), (2, True, True)]
    rows = [
        {"image_id": id, "caption": f"text {n}", "is_precanned": canned, "is_rejected": rejected}
        for n, (id, canned, rejected) in enumerate(flags)
    ]
    (tmp_path / "a.json").write_text(json.dumps(layout(rows)))
    assert read_references(tmp_path / "a.json") == {1: ["text 0"], 2: [""]}
    assert "precanned or rejected: 3." in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        '[{"image_id": "7", "caption": "A dog"}, {"image_id": "b.jpg", "caption": ""}]',
        '{"7": "A dog", "b.jpg": ""}',
        '{"image_id": 7, "caption": "A dog"}\n{"image_id": "b.jpg", "caption": ""}',
        '{"results": [{"image": 7, "output": "A dog"}, {"image": "b.jpg", "output": ""}]}',
        '{"7": ["A dog"], "b.jpg": []}',
        '{"7": [{"caption": "A dog"}], "b.jpg": [{"caption": ""}]}',
    ],
)
def test_all_result_layouts_give_the_same_captions(tmp_path, content):
    (tmp_path / "a.json").write_text(content, "utf-8-sig")
    assert read_results(tmp_path / "a.json") == {7: "A dog", "b.jpg": ""}


@pytest.mark.parametrize(
    "content", ['{"7": "a", "7": "b"}', '{"7": "a", "07": "b"}', '{"7": ["a", "b"]}']
)
def test_results_with_two_captions_per_image_are_rejected(tmp_path, content):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(InputError, match="more than one caption for these images:\n  7"):
        read_results(tmp_path / "a.json")


def test_match_ids_shortens_paths_only_if_unambiguous():
    name = "COCO_val2014_000000000110.jpg"
    assert match_ids({f"val2014/{name}": 1, "a/b.jpg": 2}, [110]) == {110: 1, "b.jpg": 2}
    assert match_ids({"a/dog.jpg": 1, "cat.png": 2}, ["dog"]) == {"dog": 1, "cat": 2}
    for ambiguous in ({f"a/{name}": 1, f"b/{name}": 2}, {name: 1, 110: 2}, {"110.jpg": 1}):
        assert match_ids(ambiguous, [110]) == ambiguous


@pytest.mark.parametrize("depth", [900, 5000, 200_000])
@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("a.json", "@"),
        ("a.json", '[{"image_id": 1, "caption": @}]'),
        ("a.json", '{"1": @}'),
        ("a.jsonl", '{"image": "a", "text": "b"}\n{"image": @, "text": "b"}'),
    ],
)
def test_deeply_nested_json_raises_input_error(tmp_path, name, template, depth):
    (tmp_path / name).write_text(template.replace("@", "[" * depth + "]" * depth))
    for read in (read_references, read_results):
        with pytest.raises(InputError, match=name):
            read(tmp_path / name)


def test_reading_imports_neither_jax_nor_optional_libraries(scenes):
    code = f"""if True:
        import pathlib, sys
        from captioner.data.readers import read_image_paths, read_references
        for read in (read_image_paths, read_references):
            print(len(read(pathlib.Path({str(scenes)!r}))))
        print(sorted({{"jax", "h5py", "pyarrow", "python_calamine"}} & set(sys.modules)))"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["60", "60", "[]"]


def test_numeric_ids_are_canonicalized(tmp_path):
    (tmp_path / "a.csv").write_text("image_id,caption\n7,a\n7.0,b\n 7 ,c\nv1.0,d\n")
    (tmp_path / "a.json").write_text('[{"image_id": 7.0, "text": "a"}, {"id": "7", "text": "b"}]')
    assert read_references(tmp_path / "a.csv") == {7: ["a", "b", "c"], "v1.0": ["d"]}
    assert read_references(tmp_path / "a.json") == {7: ["a", "b"]}


def test_results_and_coco_captions_are_verbatim(tmp_path):
    rows = [{"image_id": 1, "caption": "None"}, {"image_id": 2, "caption": " A dog\n"}]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    assert read_results(path) == {1: "None", 2: " A dog\n"}
    path.write_text(json.dumps({"annotations": rows}))
    assert read_references(path) == {1: ["None"], 2: [" A dog\n"]}


def test_results_with_a_caption_and_a_prediction_are_ambiguous(tmp_path):
    row = {"image_id": 1, "caption": "the reference", "prediction": "the output"}
    (path := tmp_path / "a.json").write_text(json.dumps([row]))
    with pytest.raises(InputError, match="--results_caption_column to caption or prediction"):
        read_results(path)
    assert read_results(path, caption_column="prediction") == {1: "the output"}


LLAVA_TURNS = [{"from": "human", "value": "<image>\nDescribe."}, {"from": "gpt", "value": "A dog"}]


def create_messages(image_part):
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [image_part, {"type": "text", "text": "Describe."}]},
        {"role": "assistant", "content": [{"type": "text", "text": "A dog"}]},
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"id": "row-0", "image": "a.jpg", "conversations": LLAVA_TURNS},
        {"image": "a.jpg", "conversations": json.dumps(LLAVA_TURNS)},
        {"image": "a.jpg", "conversations": repr(LLAVA_TURNS)},
        {"images": ["a.jpg"], "messages": create_messages({"type": "image"})},
        {"messages": create_messages({"type": "image", "image": "a.jpg"})},
        {"id": 0, "messages": create_messages({"type": "image", "image": "a.jpg"})},
        {"messages": create_messages({"type": "image_url", "image_url": {"url": "a.jpg"}})},
        {"image": "a.jpg", "prompt": "Describe.", "completion": "A dog"},
    ],
)
def test_chat_layouts_give_the_assistant_turns(tmp_path, row):
    (path := tmp_path / "a.json").write_text(json.dumps([row]))
    assert read_references(path) == {"a.jpg": ["A dog"]}


NESTED = {"en": {"caption": ["A dog", "A pup"]}, "de": {"caption": ["Ein Hund"]}}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps([{"image/key": "a"} | NESTED]),
        json.dumps({"a": {"image/key": "a"} | NESTED}),
        json.dumps({"images": [{"image/key": "a"} | NESTED]}),
        json.dumps({"annotations": [{"image_id": "a"} | NESTED]}),
        f"image/key\ten\na\t{json.dumps(NESTED['en'])}",
        "image/key,en.caption\na,A dog\na,A pup",
    ],
)
def test_dotted_paths_reach_nested_values_in_every_layout(tmp_path, content):
    (path := tmp_path / "a").write_text(content)
    assert read_references(path, "image/key", "en.caption") == {"a": ["A dog", "A pup"]}
    with pytest.raises(InputError, match=r"fr\.caption"):
        read_references(path, "image/key", "fr.caption")


@pytest.mark.parametrize("delimiter", ["\t", "\t ", ",", ";"])
def test_headerless_table_may_have_ids_without_suffixes(tmp_path, delimiter):
    (path := tmp_path / "a.txt").write_text(f"dog{delimiter}A brown dog\ncat{delimiter}A cat\n")
    assert read_references(path) == {"dog": ["A brown dog"], "cat": ["A cat"]}


def test_headerless_columns_are_selected_by_number(tmp_path):
    (path := tmp_path / "a.csv").write_text("1,A dog,2,a.jpg,4\n2,A cat,4,b.jpg,1\n")
    with pytest.raises(InputError, match="give column numbers"):
        read_references(path)
    assert read_references(path, "4", "2") == {"a.jpg": ["A dog"], "b.jpg": ["A cat"]}

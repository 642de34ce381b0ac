"""Settings that locate a run's data and select how its images are encoded."""

import dataclasses

from captioner.settings import PluginConfig, declare_setting

SPLITS = ("train", "val", "test")
SIDECAR_MODES = ("auto", "lines", "file")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Data(PluginConfig):
    annotations: str = declare_setting(
        "", "Annotation source: a file, a directory, a brace pattern of shards, or tfds:NAME."
    )
    images: str = declare_setting("", "Image directory. Defaults to the annotations' directory.")
    image_column: str = declare_setting(
        "", "Name or dotted path of the image column. Empty detects it."
    )
    caption_column: str = declare_setting(
        "", "Name or dotted path of the caption column. Empty detects it."
    )
    sidecar_captions: str = declare_setting(
        "auto",
        "Whether an image's .txt file holds one caption per line, or one caption per file.",
        choices=SIDECAR_MODES,
    )
    split_seed: int = declare_setting(
        0, "Seed of the val and test splits, if the annotations lack them."
    )
    near_duplicates: bool = declare_setting(
        True, "Treat resized and re-encoded copies as one image. False compares only file bytes."
    )
    rules_version: int = declare_setting(
        3, "Version of the rules that read and split the annotations. A run keeps its first.", 1, 3
    )
    first_train: int = declare_setting(0, "Keep only the first N training images. 0 keeps all.")
    first_val: int = declare_setting(0, "Keep only the first N validation images. 0 keeps all.")
    scenes: int = declare_setting(
        0, "Number of synthetic scenes to generate if there are no annotations."
    )
    encoder: str = declare_setting(
        "siglip", "Frozen image encoder: siglip, resnet, patches, precomputed or FILE.py:NAME."
    )
    regions: int = declare_setting(
        100, "Maximum regions per image, for precomputed features.", 1, 4096
    )
    cut_regions: bool = declare_setting(
        False, "Truncate to data.regions instead of raising an error."
    )
    features: int = declare_setting(2048, "Dimension of each precomputed region feature.", 1, 65536)
    array_names: str = declare_setting(
        "auto",
        "Naming scheme that maps an image to its precomputed features.",
        choices=("auto", "path", "stem", "name", "id", "coco"),
    )
    min_word_count: int = declare_setting(5, "Less frequent words map to the unknown token.", 1)
    max_length: int = declare_setting(
        0, "Maximum tokens per caption, including EOS. 0 fits 99% of the training captions.", 0, 512
    )
    skip_bad_images: bool = declare_setting(
        False, "Skip unreadable images instead of raising an error."
    )

    @property
    def source(self) -> str | int:
        return self.annotations or self.scenes

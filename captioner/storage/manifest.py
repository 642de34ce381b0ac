"""`settings.json`: what produced an output directory. Only this module knows the file's keys."""

import dataclasses
from pathlib import Path
from typing import Any

from captioner.errors import InputError
from captioner.io.files import read_json, write_json
from captioner.storage import migrations

FORMAT_VERSION = 3
MANIFEST_FILE_NAME = "settings.json"
WEIGHT_DIGESTS_KEY = "the weights' digests"

Settings = dict[str, Any]
"""Values by dotted setting name, together with digests of the weights and the data."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PublishedRun:
    """The content that a published run's manifest holds in place of its workdir's other files."""

    data: str
    """The data set's name."""
    sweeps: dict[str, Settings]
    """Each sweep's settings, by name."""
    metrics: dict[str, dict[str, Any]]
    """Each sweep's metric descriptions, by name."""
    curves: list[dict[str, Any]]
    errors: list[dict[str, Any]]
    best: dict[str, Any] | None
    study: dict[str, Any] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    """The version that the file was written in."""
    main_output: str | None = None
    """The first file that the command writes, which identifies the command."""
    settings: Settings = dataclasses.field(default_factory=dict)
    """What a later command must match to reuse the directory."""
    sources: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The locations of the inputs. They are never compared, so inputs may move."""
    published: PublishedRun | None = None

    @property
    def weight_digests(self) -> list[list[str]]:
        """For each model of a sweep or an error analysis, the digest of each ensemble member."""
        return self.settings.get(WEIGHT_DIGESTS_KEY, [])

    def get_split_digest(self, split_name: str = "") -> str:
        """Returns the digest of a training run's split or, by default, of a sweep's only split."""
        return self.settings.get(format_split_digest_key(split_name), "")

    def get_published_sweep(self, name: str) -> "Manifest":
        """Returns the manifest of a published run's sweep, which is empty if there is none."""
        sweeps = self.published.sweeps if self.published else {}
        return Manifest(format_version=self.format_version, settings=sweeps.get(name, {}))


def format_split_digest_key(split_name: str = "") -> str:
    return f"the {split_name} split's digest" if split_name else "the split's digest"


def has_manifest(directory: Path) -> bool:
    return (directory / MANIFEST_FILE_NAME).exists()


def read_manifest(directory: Path) -> Manifest:
    """Returns the migrated manifest of `directory`, which is empty if it has none."""
    if not has_manifest(directory):
        return Manifest()
    path = directory / MANIFEST_FILE_NAME
    match content := read_json(path):
        case {"format_version": int(version), "settings": dict()} if version > FORMAT_VERSION:
            raise InputError(f"{path} needs a newer captioner.")
        case {"format_version": int(version), "settings": dict()}:
            content = migrations.migrate_manifest(content)
        case _:
            raise InputError(f"{path} is not a captioner manifest. Choose another directory.")
    published = None
    if "sweeps" in content:
        names = [field.name for field in dataclasses.fields(PublishedRun)]
        if missing_names := [name for name in names if name not in content]:
            raise InputError(f"{path} is corrupt: it has no key {missing_names[0]!r}.")
        published = PublishedRun(**{name: content[name] for name in names})
    return Manifest(
        format_version=version,
        main_output=None if published else content.get("makes"),
        settings=content["settings"],
        sources=content.get("sources", {}),
        published=published,
    )


def write_manifest(directory: Path, manifest: Manifest) -> None:
    content: dict[str, Any] = {"format_version": FORMAT_VERSION, "settings": manifest.settings}
    if manifest.published:
        content |= vars(manifest.published)
    else:
        content |= {"makes": manifest.main_output, "sources": manifest.sources}
    write_json(directory / MANIFEST_FILE_NAME, content)

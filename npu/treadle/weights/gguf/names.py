"""How GGUF files are named: the parts of a split one, and the quantisation that `owner/repo:TAG` asks for."""

import re
from collections.abc import Iterable

from treadle_common.errors import UserError

_PART = re.compile(r"-\d{5}-of-(?!00000)(\d{5})(?=\.gguf$)", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    if not (match := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{index + 1:05}-of-{match[1]}", name) for index in range(int(match[1]))]


def models_among(files: Iterable[str]) -> list[str]:
    """The first part of each, without the encoders of images and sound."""
    models = (file for file in files if file.lower().endswith(".gguf") and "mmproj" not in file.lower())
    return sorted({part_names(file)[0] for file in models})


def tagged(files: Iterable[str], tag: str) -> list[str]:
    """The models whose name ends in the tag, or is the tag. One that lies in no folder and is not split comes first."""
    ending = re.compile(rf"(?i)(^|[-._/]){re.escape(tag.lower().removesuffix('.gguf'))}\.gguf$")
    found = [file for file in models_among(files) if file == tag or ending.search(_PART.sub("", file))]
    return sorted(found, key=len)


def choose(repository: str, files: list[str], tag: str) -> list[str]:
    """All the parts of one model. Several copies of it may differ only in how they are split."""
    found = tagged(files, tag)
    if len({_PART.sub("", file).rpartition("/")[2] for file in found}) != 1:
        offered = ", ".join(found or models_among(files)) or "no GGUF file"
        problem = "several files" if found else "no file"
        raise UserError(f"{repository} has {problem} for {tag}; it has {offered}; name one after the colon")
    return part_names(found[0])

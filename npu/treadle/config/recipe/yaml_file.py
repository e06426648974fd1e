"""Reading a YAML file, with errors that name it and the line."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import yaml

from treadle_common.errors import UserError
from treadle_common.text_files import read_text

T = TypeVar("T")

_MOST_BYTES = 256 * 1024


def read(path: str | os.PathLike[str], parse: Callable[[str], T]) -> T:
    """`parse` makes nodes or values of the text, as `yaml.compose` and `yaml.safe_load` do."""
    file = Path(os.path.expanduser(path))
    if os.path.isfile(file) and file.stat().st_size > _MOST_BYTES:
        raise UserError(f"{file} is not a recipe: it is larger than {_MOST_BYTES // 1024} KiB")
    text = read_text(file)
    try:
        return parse(text)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        cure = "; use spaces, not tabs" if "'\\t'" in problem else ""
        if "\xa0" in text:
            number = text.partition("\xa0")[0].count("\n") + 1
            cure += f"; line {number} has a no-break space, which is not a space to YAML"
        raise UserError(f"{file}{line}: not valid YAML: {problem}{cure}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file}: not valid YAML: {str(error).splitlines()[0]}") from error

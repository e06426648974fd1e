"""Reading the text files that users name."""

from pathlib import Path

from treadle_common.errors import UserError


def read_text(path: Path) -> str:
    """Returns a UTF-8 file's text without its byte-order mark, and with "\\n" line ends."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise UserError(f"{path} has NUL characters, as UTF-16 does; save it as UTF-8")
    return text

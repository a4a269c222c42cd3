"""Captions and prompts in text files."""

import io
from collections.abc import Iterator

from etils import epath

from common.errors import require
from configs.limits import CAPTION_BYTES
from input_pipeline.images import BadFile, TooLarge, unopened
from input_pipeline.sources.files import expand, normalise


def read_lines(path: epath.Path) -> Iterator[str]:
    """One at a time, so that a line past the limit is refused before it is read."""
    try:
        with path.open("rb") as file, io.TextIOWrapper(file, encoding="utf-8-sig") as text:
            while line := text.readline(CAPTION_BYTES + 1):
                if len(line) > CAPTION_BYTES:
                    raise _too_long(path)
                if "\0" in line:  # UTF-16 can pass for UTF-8
                    raise UnicodeError
                yield line
    except OSError as error:
        raise unopened(path, error) from None
    except UnicodeError:
        raise BadFile(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _too_long(path: epath.Path) -> TooLarge:
    return TooLarge(f"{path} has a caption or line past the limit of {CAPTION_BYTES:,} characters. Shorten it.")


def tidy(text: str) -> str:
    return normalise(" ".join(text.split()))


def read_caption(path: epath.Path) -> str:
    text = io.StringIO()
    for line in read_lines(path):
        text.write(line)
        if text.tell() > CAPTION_BYTES:
            raise _too_long(path)
    return tidy(text.getvalue())


def read_prompts(path: epath.PathLike) -> list[str]:
    """One prompt for each line that is not blank."""
    prompts = list(filter(None, map(tidy, read_lines(expand(path)))))
    require(prompts, f"{path} has no prompts. Write one on each line.")
    return prompts

"""Users' text on pictures and in file names."""

import re
import unicodedata
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

LINE_HEIGHT = 14
LONGEST_NAME = 64  # bytes, of the 255 that a file's name may have

_FONT = ImageFont.load_default(11)


def for_file_name(text: str) -> str:
    """Letters of any script, digits and dashes, so that it names no other folder on any system."""
    return re.sub(r"[^\w-]+", "_", text).encode()[:LONGEST_NAME].decode(errors="ignore").strip("_")


def _without_accents(text: str) -> str:
    """Pillow's own font has few letters beyond ASCII."""
    return "".join(x for x in unicodedata.normalize("NFKD", text) if not unicodedata.combining(x))


def class_title(names: Sequence[str], label: int) -> str:
    """A name that cannot be drawn gets its number too."""
    return names[label] if _without_accents(names[label]).isascii() else f"#{label} {names[label]}"


def write_line(canvas: Image.Image, text: str, left: int, top: int, width: int) -> None:
    """Cut short where it would be wider."""
    text = shown = " ".join(_without_accents(text[:width]).encode(errors="replace").decode().split())
    while text and _FONT.getlength(shown) > width:
        text = text[:-1]
        shown = f"{text}.."
    ImageDraw.Draw(canvas).text((left, top), shown, "black", _FONT)

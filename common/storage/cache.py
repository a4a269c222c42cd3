"""Where compiled programs, reference statistics and downloads are kept between runs."""

import os
from pathlib import Path


def cache_dir() -> Path:
    return Path(os.environ.get("ANYSTEP_CACHE") or Path.home() / ".cache" / "anystep")

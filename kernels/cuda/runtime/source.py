"""The text that NVRTC compiles. This needs no GPU package."""

import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
OPTIONS = ("-std=c++17",)
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@cache
def source(file: str) -> str:
    """A file under ROOT with its headers pasted in, each once: CuPy's cache would miss a change
    to one."""
    seen = set()

    def pasted(path: Path) -> str:
        if path in seen:
            return ""
        seen.add(path)
        text = path.read_text("utf-8").replace("#pragma once", "")
        return _INCLUDE.sub(lambda match: pasted((path.parent / match[1]).resolve()), text)

    return pasted((ROOT / file).resolve())

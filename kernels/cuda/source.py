"""The text that NVRTC compiles. This needs no GPU package."""

import re
from functools import cache
from importlib.resources import files

OPTIONS = ("-std=c++17",)
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@cache
def source(file: str) -> str:
    """A file with its headers pasted in, each once: CuPy's cache would miss a change to one."""
    seen = set()

    def pasted(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = files(__package__).joinpath(name).read_text("utf-8").replace("#pragma once", "")
        return _INCLUDE.sub(lambda match: pasted(match[1]), text)

    return pasted(file)

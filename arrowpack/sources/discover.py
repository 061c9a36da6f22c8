"""From what the user named to a list of inputs."""

import glob
import os
from os import PathLike
from typing import Any

from arrowpack.errors import InputError
from arrowpack.sources.records import Input, ReadOptions


def find_inputs(
    inputs: Any,
    options: ReadOptions,
    *,
    split: str | None = None,
    manifest: str | PathLike | None = None,
    exclude: str | None = None,
) -> list[Input]:
    found = []
    for name in map(os.fspath, inputs if isinstance(inputs, list | tuple) else [inputs]):
        pattern = os.path.join(name, "**", "*.jsonl*") if os.path.isdir(name) else name
        paths = sorted(glob.glob(pattern, recursive=True))
        if not paths:
            raise InputError(f"{name}: no such file.")
        for path in paths:
            info = os.stat(path)
            stamp = str(info.st_mtime_ns)
            found.append(
                Input(name=path, location=os.path.abspath(path), size=info.st_size, stamp=stamp)
            )
    return found

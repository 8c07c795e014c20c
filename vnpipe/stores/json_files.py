"""Reading and writing JSON objects.

msgspec maps structs to keys, and `json` handles the text: only `json` accepts the lone surrogates
in a file name that is not UTF-8.
"""

import json
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from vnpipe.errors import InputError
from vnpipe.stores.files import write_text_atomically

type JsonObject = msgspec.Struct | dict[str, Any]


def read_struct[Schema](path: Path, schema: type[Schema]) -> Schema:
    """Return the file at `path`, validated against `schema`."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), schema)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is corrupt: {error}.") from None
    except OSError, ValueError:
        raise InputError(f"{path} is missing or corrupt.") from None


def read_json(path: Path) -> dict[str, Any]:
    return read_struct(path, dict[str, Any])


def encode_json(value: JsonObject) -> str:
    builtins = msgspec.to_builtins(value, enc_hook=np.generic.item)
    return json.dumps(builtins, indent=2, allow_nan=False)


def write_json(path: Path, value: JsonObject) -> None:
    write_text_atomically(path, encode_json(value) + "\n")

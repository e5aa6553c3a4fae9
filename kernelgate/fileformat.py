"""What the vector file's reader and writer share. See docs/format.md."""

import hashlib
import json
from typing import Any

import h5py
import numpy as np

from kernelgate.dtypes import BOOL, type_of

FORMAT = b"kernelgate"
VERSION = 2

MAX_MANIFEST_BYTES = 256 << 20
MAX_STORED_BYTES = 2 << 30  # one tensor in the file
MAX_REPEATED_BYTES = 16 << 30  # one tensor on the device
_METADATA_CACHE_BYTES = 128 << 10


def storage_type(dtype: np.dtype) -> np.dtype:
    """HDF5 has no faithful bf16, fp8 or bool, so their bits are stored as unsigned integers."""
    is_faithful = type_of(dtype).is_standard and dtype != BOOL
    return dtype if is_faithful else np.dtype(f"<u{dtype.itemsize}")


def with_small_cache(file: h5py.File) -> h5py.File:
    """Each tensor is looked up once, and HDF5 would keep 5 kB in memory for every one."""
    cache = file.id.get_mdc_config()
    cache.set_initial_size = True
    cache.initial_size = cache.min_size = cache.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(cache)
    return file


def digest(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()

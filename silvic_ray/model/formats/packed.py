"""Open what a model may be wrapped in: compression, and pickles."""

import io
import lzma
import re
from typing import Any

import pyarrow as pa

from silvic_ray.errors import ModelError

MAX_MODEL_BYTES = 16 << 30
PICKLE = re.compile(rb"\x80[\x02-\x05]|c(copy_reg|sklearn|xgboost|lightgbm|catboost)")

# The first bytes of each kind of compression. Arrow's gzip also reads joblib's bare zlib.
_CODECS = {
    rb"\x1f\x8b|x[\x01\x5e\x9c\xda]": "gzip",
    rb"BZh": "bz2",
    rb"\x04\x22\x4d\x18": "lz4",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"\xfd7zXZ|\]\x00\x00": "lzma",
}
_CHUNK_BYTES = 16 << 20


def decompressed(data: bytes) -> bytes:
    codec = next((name for mark, name in _CODECS.items() if re.match(mark, data)), None)
    if codec is None:
        return data
    result = io.BytesIO()
    try:
        with _open(data, codec) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                if result.tell() + len(chunk) > MAX_MODEL_BYTES:
                    raise ModelError(
                        f"unpacked, it is over the limit of {MAX_MODEL_BYTES >> 30} GiB"
                    )
                result.write(chunk)
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise ModelError(f"its {codec} data is damaged ({error}); copy or save it again") from None
    return result.getvalue()


def _open(data: bytes, codec: str) -> Any:
    if codec == "lzma":
        return lzma.open(io.BytesIO(data))
    return pa.input_stream(pa.py_buffer(data), compression=codec)


def unpickled(data: bytes) -> Any:
    """This runs whatever code the file holds."""
    try:
        import joblib

        return joblib.load(io.BytesIO(data))
    except Exception as error:
        raise ModelError(
            f"it is a pickle that does not load ({type(error).__name__}: {error!s:.200}); "
            "install joblib, and the versions of the libraries that saved it"
        ) from None

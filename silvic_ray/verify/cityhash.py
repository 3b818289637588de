"""CatBoost's hash of a category: the first version of CityHash64, in Python's own integers."""

from functools import lru_cache

_K0, _K1 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273
_K2, _K3 = 0x9AE16A3B2F90404F, 0xC949D7C7509E6557
_WRAP = 2**64


@lru_cache(1 << 16)
def category_hash(text: bytes) -> int:
    """The low 32 bits, as a signed number."""
    return (_hash(text) + 2**31) % 2**32 - 2**31


def _rotate(number: int, bits: int) -> int:
    """Rotate the low 64 bits to the right."""
    number %= _WRAP
    return ((number >> bits) | (number << (64 - bits))) % _WRAP


def _mix(number: int) -> int:
    number %= _WRAP
    return number ^ (number >> 47)


def _join(low: int, high: int) -> int:
    factor = 0x9DDFEA08EB382D69
    return _mix((high ^ _mix((low ^ high) * factor)) * factor) * factor % _WRAP


def _hash(text: bytes) -> int:
    size = len(text)

    def word(at: int, length: int = 8) -> int:
        """A negative `at` counts from the end of the text."""
        return int.from_bytes(text[at % size :][:length], "little")

    def half(a: int, b: int, c: int, z: int) -> tuple[int, int]:
        turned = _rotate(a + z, 52) + _rotate(a + b + c, 31) + _rotate(a, 37) + _rotate(a + b, 7)
        return a + b + c + z, turned

    def weak(at: int, a: int, b: int) -> tuple[int, int]:
        w, x, y, z = (word(at + step) for step in (0, 8, 16, 24))
        return a + w + x + y + z, _rotate(a + b + w + z, 21) + _rotate(a + w + x + y, 44) + a + w

    if size == 0:
        return _K2
    if size < 4:
        return _mix(((text[0] + 256 * text[size // 2]) * _K2) ^ ((size + 4 * text[-1]) * _K3)) * _K2
    if size <= 8:
        return _join(size + 8 * word(0, 4), word(-4, 4))
    if size <= 16:
        return _join(word(0), _rotate(word(-8) + size, size)) ^ word(-8)
    if size <= 32:
        a, b, c = word(0) * _K1, word(8), word(-8) * _K2
        low = _rotate(a - b, 43) + _rotate(c, 30) + word(-16) * _K0
        return _join(low, a + _rotate(b ^ _K3, 20) - c + size)
    if size <= 64:
        v0, v1 = half(word(0) + (size + word(-16)) * _K0, word(8), word(16), word(24))
        w0, w1 = half(word(16) + word(-32), word(-24), word(-16), word(-8))
        return _mix(_mix((v0 + w1) * _K2 + (w0 + v1) * _K0) * _K0 + v1) * _K2
    v0, v1 = weak(-64, size, word(-16) ^ _K1)
    w0, w1 = weak(-32, size * _K1, _K0)
    z = (word(-56) ^ _K0) + _mix(v1) * _K1
    x, y = _rotate(z + word(0), 39) * _K1, _rotate(word(-16) ^ _K1, 33) * _K1
    for at in range(0, size - 64, 64):
        x, y, z = (
            _rotate(z ^ w0, 33),
            (_rotate(y + v1 + word(at + 48), 42) * _K1) ^ v0,
            (_rotate(x + y + v0 + word(at + 16), 37) * _K1) ^ w1,
        )
        v0, v1 = weak(at, v1 * _K1 % _WRAP, z + w0)
        w0, w1 = weak(at + 32, x + w1, y)
    return _join(_join(v0, w0) + _mix(y) * _K1 + z, _join(v1, w1) + x)

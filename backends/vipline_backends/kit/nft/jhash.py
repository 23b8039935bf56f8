"""The kernel's `jhash` expression, so that we can work out the numbers that it gives to packets."""

import struct

_JHASH_INITVAL = 0xDEADBEEF
_WORD = 0xFFFFFFFF
# The rotations of the mixing and of the final step of Bob Jenkins's lookup3.
_MIX = (4, 6, 8, 16, 19, 4)
_FINAL = (14, 11, 25, 16, 4, 14, 24)


def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) & _WORD


def jhash(key: bytes, modulus: int, seed: int) -> int:
    """`key` is the content of whole registers, so its length is a multiple of four."""
    a = b = c = (_JHASH_INITVAL + len(key) + seed) & _WORD
    while len(key) > 12:
        x, y, z = struct.unpack_from("=3I", key)
        a = (a + x) & _WORD
        b = (b + y) & _WORD
        c = (c + z) & _WORD
        key = key[12:]
        for bits in _MIX:  # Each round does the same to the next word, so the three change places.
            a, b, c = b, (c + b) & _WORD, ((a - c) & _WORD) ^ _rotated(c, bits)
    x, y, z = struct.unpack("<3I", key.ljust(12, b"\0"))
    a = (a + x) & _WORD
    b = (b + y) & _WORD
    c = (c + z) & _WORD
    for bits in _FINAL:
        a, b, c = b, ((c ^ b) - _rotated(b, bits)) & _WORD, a
    return int(b * modulus >> 32)

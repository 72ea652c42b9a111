"""Philox4x32-10 in NumPy, as a reference."""

import numpy as np

# Random123's kat_vectors: counter, key, result.
KNOWN_ANSWERS = [
    [int(word, 16) for word in line.split()]
    for line in (
        "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
        "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
        "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
    )
]
MASK = 2**32 - 1


def block(counter, key):
    x = [np.asarray(word, np.uint64) for word in counter]
    for number in range(10):
        first, second = x[0] * np.uint64(0xD2511F53), x[2] * np.uint64(0xCD9E8D57)
        keys = (key[0] + number * 0x9E3779B9) & MASK, (key[1] + number * 0xBB67AE85) & MASK
        x = [(second >> 32) ^ x[1] ^ keys[0], second & MASK, (first >> 32) ^ x[3] ^ keys[1], first & MASK]
    return x


def bits(positions, seed, offset=0):
    positions = np.asarray(positions, np.uint64)
    counter = (positions >> 2) & MASK, positions >> 34, offset & MASK, (offset >> 32) & MASK
    return np.choose((positions & 3).astype(int), block(counter, (seed & MASK, (seed >> 32) & MASK))).astype(np.uint32)


def uniform(shape, seed, offset=0, digits=24):
    return (bits(np.arange(np.prod(shape, dtype=int)), seed, offset) >> 32 - digits).reshape(shape) / 2**digits

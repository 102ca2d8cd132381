"""The bins of every histogram: a float32's sign, exponent and top two mantissa bits.

That makes four bins an octave, with no range to choose, so histograms merge by addition.
"""

import struct

BINS = 2048
DROPPED_BITS = 21


def bin_edge(index: int) -> float:
    """Return a bin's edge that is nearer to zero, and belongs to it. The next bin's is its other edge."""
    return struct.unpack("f", struct.pack("I", index << DROPPED_BITS))[0]

"""exp and log in plain arithmetic, so that loops over them vectorise. The C library's do not."""

import math

import numpy as np

from mtl_stream.accelerate import kernel

_LOG_TWO = math.log(2)
_MANTISSA, _BIAS = 52, 1023  # of a float64
_ROOT_HALF = int(np.float64(0.5**0.5).view(np.int64))
# Taylor's coefficients from the highest power down, as far as rounding can tell.
_EXP = tuple(1 / math.factorial(power) for power in range(12, -1, -1))  # within log(2) / 2 of 0
_ARTANH = tuple(1 / power for power in range(19, 0, -2))  # within 0.172 of 0


@kernel
def exp(x: float) -> float:
    """Return e^x = 2^n e^r, for |x| under 700."""
    n = np.floor(x * (1 / _LOG_TWO) + 0.5)
    rest, total = x - n * _LOG_TWO, 0.0
    for coefficient in _EXP:
        total = total * rest + coefficient
    return total * np.int64((np.int32(n) + _BIAS) << _MANTISSA).view(np.float64)


@kernel
def log(x: float) -> float:
    """Return n log 2 + 2 artanh((m - 1) / (m + 1)) for a finite x = 2^n m >= 1, else NaN."""
    bits = np.float64(x).view(np.int64)
    n = (bits - _ROOT_HALF) >> _MANTISSA
    m = np.int64(bits - (n << _MANTISSA)).view(np.float64)
    ratio, total = (m - 1.0) / (m + 1.0), 0.0
    for coefficient in _ARTANH:
        total = total * (ratio * ratio) + coefficient
    return np.int32(n) * _LOG_TWO + 2.0 * ratio * total if x < np.inf else np.nan

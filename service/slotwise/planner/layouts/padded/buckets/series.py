"""The values along one axis, under each of vllm-gaudi's strategies."""

import math


def exponential(low: int, step: int, high: int, count: int, exact_top: bool = False) -> list[int]:
    if count <= 1:
        return [high]
    start = low if low > 1 else step
    # The order of these operations matters: 2048.000000000001 rounds up a whole step, on the device too.
    values = [math.ceil(start * (high / start) ** (1.0 / (count - 1) * index) / step) * step for index in range(count)]
    if exact_top:
        values[-1] = high
    *lower, top = sorted({*values, *([low] if low <= 1 else [])})
    return sorted({*lower, min(top, high)})


def linear(low: int, step: int, high: int) -> list[int]:
    """`high` is left out unless the series lands on it."""
    start = low or step
    doublings = (start << power for power in range(step.bit_length()))
    ramp = [value for value in doublings if value < step and value <= high]
    return [0] * (low == 0) + ramp + [value for value in range(step, high + 1, step) if value >= start]


def padding_aware(low: int, step: int, high: int, pad_max: int, pad_percent: int) -> list[int]:
    """Doubles up to `step`, then keeps a value only where skipping it would pad by too much."""
    pad_max = pad_max or high
    values = [low]
    while values[-1] <= step and (doubled := 2 * values[-1] or 1) <= high:
        values.append(doubled)
    for value in range(values[-1] + step, high + 1, step) if values[-1] > step else ():
        gap = value + step - values[-1] - 1
        if gap / (value + step) > pad_percent / 100 or gap > pad_max or value % pad_max == 0:
            values.append(value)
    return sorted({*values, high})

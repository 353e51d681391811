"""The shapes to which terms are padded, so that nearby sizes share a compiled solver."""

import functools
import math
from typing import NamedTuple

# By the largest row count to which each applies: how many sizes there are between powers of two.
SIZES_PER_OCTAVE = {64: 1, 4096: 4, math.inf: 8}
MIN_ROW_COUNT = 32
# An optimiser's evaluations of a small term take less time than the calls do, so it pads more.
MIN_COARSE_ROW_COUNT, MAX_COARSE_ROW_COUNT = 512, 2048
COARSE_COLUMN_COUNTS = (4, 8)
SPARE_ROW_COUNT = 16  # two for each added column
MAX_CAPACITY = {True: 16, False: 512}  # members in one call, by `is_coarse`
MAX_BATCH_ENTRIES = 2**18  # of all the members' rows, so that they stay in the processor's cache


class BatchShape(NamedTuple):
    """The members of one call, and the padded rows and columns of each term."""

    capacity: int
    term_shapes: tuple[tuple[int, int], ...]


def round_row_count(row_count: int) -> int:
    """The next size in a series whose ratio is from 1.06 to 1.25, past the smallest sizes."""
    step_count = next(count for limit, count in SIZES_PER_OCTAVE.items() if row_count <= limit)
    step = max(2 ** max((row_count - 1).bit_length() - 1, 0) // step_count, 1)
    return max(-(-row_count // step) * step, MIN_ROW_COUNT)


@functools.lru_cache
def choose_batch_shape(term_shapes: tuple[tuple[int, int], ...], is_coarse: bool) -> BatchShape:
    """Coarse padding suits a few evaluations at a time, and fine padding suits thousands."""
    padded = tuple(_pad_shape(*shape, is_coarse) for shape in term_shapes)
    fitting_count = MAX_BATCH_ENTRIES // max(sum(map(math.prod, padded)), 1)
    return BatchShape(
        min(2 ** max(fitting_count.bit_length() - 1, 0), MAX_CAPACITY[is_coarse]), padded
    )


def _pad_shape(row_count: int, column_count: int, is_coarse: bool) -> tuple[int, int]:
    if not is_coarse or row_count > MAX_COARSE_ROW_COUNT:
        return round_row_count(row_count), column_count
    row_count = max(2 ** (row_count - 1).bit_length(), MIN_COARSE_ROW_COUNT)
    column_count = next((x for x in COARSE_COLUMN_COUNTS if x >= column_count), column_count)
    return row_count + SPARE_ROW_COUNT, column_count

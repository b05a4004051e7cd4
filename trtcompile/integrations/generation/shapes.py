"""The closed set of shapes that a step is compiled for, and how tokens are divided among them."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trtcompile.errors import TrtCompileError

#: Each size is this many times the one before. Every shape adds to the plan and to the warm-up.
_RATIO = 4
_FIRST_SPAN = 512
#: The limits of a default prefill call, in tokens: of one row, and of all rows together.
_MIN_CHUNK, _MAX_CHUNK, _MAX_TOKENS = 16, 512, 2048
#: A call reads all the weights, which takes about as long as computing this many tokens.
_TOKENS_PER_CALL = 256


class StepShape(NamedTuple):
    rows: int
    #: The new tokens of each row.
    tokens: int
    #: How many slots of the cache attention reads.
    span: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.tokens}x{self.span}"


class Feed(NamedTuple):
    """What one row holds, and what it is to take."""

    held: int
    new: int
    #: The least span that it needs, whatever it holds: the length of its encoder's text.
    span: int = 0


class Call(NamedTuple):
    shape: StepShape
    #: The shape's rows are those of the cache from this one on.
    first: int
    #: By row, how many tokens it takes. The other rows idle.
    counts: dict[int, int]
    #: How many tokens of each of these rows are left for later calls.
    left: int


def default_shapes(max_rows: int, max_length: int) -> list[StepShape]:
    """Decode and prefill at each batch size and span, and a short prefill at the first span."""
    spans, shapes = _ladder(_FIRST_SPAN, max_length), []
    for rows in _ladder(1, max_rows):
        budget = 2 ** math.floor(math.log2(_MAX_TOKENS / rows))
        chunk = min(max(budget, _MIN_CHUNK), _MAX_CHUNK, spans[0])
        shapes += [StepShape(rows, tokens, span) for tokens in (1, chunk) for span in spans]
        shapes.append(StepShape(rows, max(chunk // _RATIO, 1), spans[0]))
    return sorted(set(shapes))


def parse_shapes(given: Any, max_rows: int, max_length: int) -> list[StepShape]:
    """The user's shapes, and the one that can serve any request."""
    try:
        shapes = {StepShape(*map(operator.index, shape)) for shape in given}
    except TypeError:
        raise TrtCompileError(
            f"shapes must be a list of (rows, tokens, span), as in [(1, 64, 256)], not {given!r}."
        ) from None
    for rows, tokens, span in shapes:
        if not (1 <= rows <= max_rows and 1 <= tokens <= span <= max_length):
            raise TrtCompileError(
                f"shapes holds {(rows, tokens, span)}. Keep 1 <= rows <= max_batch_size "
                f"({max_rows}) and 1 <= tokens <= span <= max_length ({max_length})."
            )
    return sorted({*shapes, StepShape(max_rows, 1, max_length)})


def _ladder(first: int, last: int) -> list[int]:
    """No size is within a third of the last, where it would save too little."""
    sizes = []
    while 3 * first <= 2 * last:
        sizes.append(first)
        first *= _RATIO
    return [*sizes, last]


class Planner:
    """Chooses the calls that feed some rows their tokens."""

    def __init__(self, shapes: Iterable[StepShape], is_recurrent: bool) -> None:
        """A recurrent state would take in padding, so only its first call may be padded."""
        self._shapes = sorted(shapes, key=lambda x: (x.rows * x.tokens, x.span))
        self._is_recurrent = is_recurrent
        self._heights = sorted({shape.rows for shape in self._shapes})
        self._chunks = sorted({shape.tokens for shape in self._shapes}, reverse=True)

    def calls(self, feeds: Mapping[int, Feed]) -> list[Call]:
        """Prompts go together or in smaller groups of rows, whichever computes less."""
        if all(feed.new == 1 for feed in feeds.values()):
            return list(self._together(feeds))
        plans = (self._in_groups(feeds, height) for height in reversed(self._heights))
        return min(plans, key=_cost)

    def _in_groups(self, feeds: Mapping[int, Feed], height: int) -> list[Call]:
        groups: dict[int, dict[int, Feed]] = {}
        lowest = min(feeds)
        for row, feed in feeds.items():
            groups.setdefault((row - lowest) // height, {})[row] = feed
        return [call for group in groups.values() for call in self._together(group)]

    def _together(self, feeds: Mapping[int, Feed]) -> Iterator[Call]:
        """All rows end in the last call. The shortest chunk goes first, where the span is least."""
        left = max(feed.new for feed in feeds.values())
        while left:
            sizes = (n for chunk in self._chunks for n in (left % chunk, chunk) if 0 < n <= left)
            candidates = (self._call(feeds, left, size) for size in sizes)
            call = next(call for call in candidates if call is not None)
            yield call
            left = call.left

    def _call(self, feeds: Mapping[int, Feed], left: int, size: int) -> Call | None:
        """The cheapest that takes `size` of the last `left` tokens. For 1 there is always one."""
        counts, span, after = {}, 0, left - size
        unpadded = set()  # the counts of the rows that cannot take padding
        for row, (held, new, least) in feeds.items():
            if new > after:
                counts[row], end = min(new - after, size), held + new - after
                span = max(span, least, end)
                if self._is_recurrent and end > counts[row]:
                    unpadded.add(counts[row])
        lowest = min(counts)
        height = max(counts) - lowest + 1
        for shape in self._shapes:
            fits = shape.rows >= height and shape.tokens >= size and shape.span >= span
            if fits and unpadded <= {shape.tokens}:
                # Row 0 is preferred, because warmup() has captured the CUDA graph for it.
                first = 0 if lowest + height <= shape.rows else lowest
                return Call(shape, min(first, self._heights[-1] - shape.rows), counts, after)
        return None


def _cost(calls: Sequence[Call]) -> int:
    return sum(call.shape.rows * call.shape.tokens + _TOKENS_PER_CALL for call in calls)

"""`Rows`: the cache's tensors, what each row holds, and the calls of the step that fill them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from trtcompile.errors import ProfileError
from trtcompile.integrations.generation.cache_view import RECURRENT
from trtcompile.integrations.generation.shapes import Call, Feed, Planner, StepShape

#: By name, each tensor's shape without the rows, and its type.
Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]
#: The prefix of the names of cross-attention's keys and values.
SOURCE = "source_"
#: The name of the attention mask of the encoder's text.
SOURCE_MASK = "source_mask"


class Rows:
    """One sequence in each row. Lengths stay on the host, so nothing waits for the GPU."""

    def __init__(
        self,
        step: Callable[..., torch.Tensor],
        shapes: Sequence[StepShape],
        layout: Layout,
        device: torch.device,
    ) -> None:
        self._step, self.shapes, self.device = step, tuple(shapes), device
        self.count, self.max_length = max(x.rows for x in shapes), max(x.span for x in shapes)
        self._planner = Planner(shapes, any(name.startswith(tuple(RECURRENT)) for name in layout))
        self.lengths = [0] * self.count
        #: For each row, the length of the encoder's output.
        self.source_lengths = [0] * self.count
        with torch.inference_mode(False):
            self.tensors = {
                name: torch.zeros(self.count, *shape, dtype=dtype, device=device)
                for name, (shape, dtype) in layout.items()
            }
            self._slots = torch.arange(self.max_length, device=device)
        self._windows: dict[tuple[int, int], dict[str, torch.Tensor]] = {}
        self._last_positions: tuple[Any, list[torch.Tensor]] = None, []
        #: No row has been written beyond this slot, except in its spare slots.
        self._reach = 0
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def follow_stream(self) -> None:
        """Puts the current CUDA stream behind the one that last used the cache.

        The engine orders only its own calls, and not the ops that clear or reorder rows.
        """
        if self._stream is None:
            return
        if (stream := torch.cuda.current_stream(self.device)) != self._stream:
            stream.wait_stream(self._stream)
            for x in (self._slots, *self._last_positions[1], *self.tensors.values()):
                x.record_stream(stream)
            self._stream = stream

    def feed(self, ids: torch.Tensor, counts: Sequence[int], rows: Sequence[int]) -> torch.Tensor:
        """Row `rows[i]` takes the last `counts[i]` tokens of `ids[i]`. Returns the next logits."""
        spans = self.source_lengths if SOURCE_MASK in self.tensors else [0] * self.count
        feeds = {
            row: Feed(self.lengths[row], count, spans[row])
            for row, count in zip(rows, counts, strict=True)
        }
        for row, (held, new, _) in feeds.items():
            if held + new > self.max_length:
                raise ProfileError(
                    f"Row {row} holds {held} tokens, and {new} more would pass max_length, "
                    f"{self.max_length}. Release it, or compile for a greater max_length."
                )
        ids = self._upload(ids.tolist()) if ids.is_cpu else ids.to(self.device)
        by_row = self._spread(ids, rows)
        results: list[torch.Tensor] = []
        places: dict[int, int] = {}  # of each row's logits among the results
        for call in self._planner.calls(feeds):
            stop, (height, width, _) = ids.shape[1] - call.left, call.shape
            chunk = by_row[call.first : call.first + height, max(stop - width, 0) : stop]
            logits = self._run(call, chunk if stop >= width else F.pad(chunk, (width - stop, 0)))
            if not call.left:
                places |= {row: sum(map(len, results)) + row - call.first for row in call.counts}
                results.append(logits)
        joined = torch.cat(results) if len(results) > 1 else results[0]
        return joined[self._index([places[row] for row in rows])]

    def set_source(
        self, rows: Sequence[int], projected: Mapping[str, torch.Tensor], mask: torch.Tensor | None
    ) -> None:
        """Gives rows the keys and values of their encoder's output."""
        index, length = self._index(rows), next(iter(projected.values())).shape[2]
        for name, x in projected.items():
            self.tensors[name][index, :, :length] = x
        if mask is not None:
            self.tensors[SOURCE_MASK][index] = F.pad(mask, (0, self.max_length - mask.shape[1]))
        for row in rows:
            self.source_lengths[row] = length
        self._reach = max(self._reach, length)

    def reorder(self, sources: torch.Tensor) -> None:
        """Row i becomes a copy of row `sources[i]`, which is a beam of the same prompt."""
        count = len(sources)
        for name, x in self.tensors.items():
            if not name.startswith(SOURCE):
                used = _up_to(name, x, max(self.lengths[:count]))
                used[:count] = used[sources]

    def release(self, rows: Iterable[int]) -> None:
        """Clears them too: attention weighs a stale slot with 0, which would not hide a NaN."""
        if used := sorted({row for row in rows if self.lengths[row] or self.source_lengths[row]}):
            index = self._index(used)
            for row in used:
                self.lengths[row] = self.source_lengths[row] = 0
            for name, x in self.tensors.items():
                part = _up_to(name, x, self._reach)
                if isinstance(index, slice):
                    part[index].zero_()
                else:
                    part.index_fill_(0, index, 0)
        if not any(self.lengths) and not any(self.source_lengths):
            self._reach = 0

    def rehearse(self) -> None:
        """Calls each shape with all rows idle. The second call captures its CUDA graph."""
        for shape in self.shapes * 2:
            ids = torch.zeros(shape[:2], dtype=torch.int64, device=self.device)
            self._run(Call(shape, 0, {}, 0), ids)

    def _run(self, call: Call, ids: torch.Tensor) -> torch.Tensor:
        (height, width, span), first = call.shape, call.first
        if (window := self._windows.get((first, height))) is None:
            window = {name: x[first : first + height] for name, x in self.tensors.items()}
            self._windows[first, height] = window
        padding, ends = [width] * height, [0] * height
        for row, count in call.counts.items():
            padding[row - first], ends[row - first] = width - count, self.lengths[row] + count
        positions = self._positions(padding, ends, span)
        self._reach = max(self._reach, max(ends) + width)
        for row in call.counts:  # first, so that an interrupted call's rows are cleared
            self.lengths[row] = ends[row - first]
        logits = self._step(ids, *positions, window)
        if width == 1:  # while the GPU works, prepare for the same rows to take another token
            self._positions(padding, [end and end + 1 for end in ends], span)
        return logits

    def _positions(self, padding: list[int], ends: list[int], span: int) -> list[torch.Tensor]:
        """The step's `padding` and `filled`."""
        if self._last_positions[0] != (key := (padding, ends, span)):
            uploaded = self._upload([padding, ends])
            self._last_positions = key, [uploaded[0], self._slots[:span] < uploaded[1, :, None]]
        return self._last_positions[1]

    def _spread(self, ids: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
        """With one line for each row of the cache."""
        if isinstance(index := self._index(rows), slice):
            margins = (0, 0, index.start, self.count - index.stop)
            return F.pad(ids, margins) if any(margins) else ids
        return ids.new_zeros(self.count, ids.shape[1]).index_copy_(0, index, ids)

    def _index(self, rows: Sequence[int]) -> Any:
        if list(rows) == list(range(rows[0], stop := rows[0] + len(rows))):
            return slice(rows[0], stop)
        return self._upload(rows)

    def _upload(self, values: Sequence[Any]) -> torch.Tensor:
        """From pinned memory, because a plain copy would wait for the GPU."""
        held = torch.tensor(values, device="cpu", pin_memory=self.device.type == "cuda")
        return held.to(self.device, non_blocking=True)


def _up_to(name: str, x: torch.Tensor, slots: int) -> torch.Tensor:
    return x[:, :, :slots] if "keys" in name or "values" in name else x

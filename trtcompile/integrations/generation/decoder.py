"""`Decoder`: the step call and the encoder, whose inputs are checked before any write."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from trtcompile.errors import OutOfRangeError, ProfileError, TrtCompileError
from trtcompile.integrations.generation.rows import SOURCE_MASK, Rows
from trtcompile.integrations.generation.shapes import StepShape


def source_shapes(shapes: Sequence[StepShape]) -> list[tuple[int, int]]:
    """The rows and lengths that an encoder of text is compiled for, in order of cost."""
    sizes = {(x.rows, n) for x in shapes for n in (x.tokens, x.span) if n > 1}
    return sorted(sizes, key=lambda size: (size[0] * size[1], size))


class Decoder:
    """`parts` holds the "encoder" and the "projections" of an encoder-decoder, compiled or not."""

    def __init__(self, rows: Rows, parts: Mapping[str, Callable], vocabulary: int) -> None:
        self.rows, self._parts, self._vocabulary = rows, parts, vocabulary
        self._device = rows.device
        self.has_encoder = "encoder" in parts
        self.reads_text = SOURCE_MASK in rows.tensors
        self._source_shapes = source_shapes(rows.shapes)

    def step(self, input_ids: Any, rows: Any) -> torch.Tensor:
        ids, counts = self._tokens(input_ids)
        rows = self.named(range(len(ids)) if rows is None else rows, len(ids))
        if self.has_encoder and (bare := [x for x in rows if not self.rows.source_lengths[x]]):
            raise TrtCompileError(f"Row {bare[0]} has no input yet. Call encode() for it first.")
        return self.rows.feed(ids, counts, rows)

    def named(self, given: Any, count: int | None = None) -> list[int]:
        """Distinct rows of the cache, and `count` of them."""
        self.check_batch(count or 0)
        try:
            listed = given.tolist() if hasattr(given, "tolist") else given
            rows = list(map(operator.index, [listed] if isinstance(listed, int) else listed))
        except TypeError:
            raise TrtCompileError(f"rows must be a list of integers, not {given!r}.") from None
        if len(set(rows)) < len(rows) or not all(0 <= row < self.rows.count for row in rows):
            raise ProfileError(
                f"rows is {rows}. Name each row once, and keep within 0..{self.rows.count - 1}."
            )
        if count not in (None, len(rows)):
            raise TrtCompileError(f"rows names {len(rows)} rows for {count} inputs. Give one each.")
        return rows

    def check_batch(self, count: int) -> None:
        if count > self.rows.count:
            raise ProfileError(
                f"The request needs {count} rows, counting beams and returned sequences, but "
                f"max_batch_size is {self.rows.count}. Split it, or compile for more."
            )

    def check_tokens(self, ids: torch.Tensor) -> None:
        """An engine would read zeros for a token that has no embedding."""
        _check_form(ids)
        low, high = torch.stack(ids.aminmax()).tolist()
        if low < 0 or high >= self._vocabulary:
            raise OutOfRangeError(
                f"Token {low if low < 0 else high} is outside the model's vocabulary, "
                f"0..{self._vocabulary - 1}. Use the model's own tokenizer."
            )

    def encoded(self, source: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        """The encoder's hidden states."""
        source = source.to(self._device)
        if not self.reads_text:
            return self._parts["encoder"](self._padded(source))[: len(source)]
        self.check_tokens(source)
        operands = map(self._padded, (source.long(), self._mask(mask, source)))
        return self._parts["encoder"](*operands)[: len(source), : source.shape[1]]

    def set_source(self, hidden: torch.Tensor, mask: Any, rows: Sequence[int]) -> None:
        if used := [row for row in rows if self.rows.lengths[row]]:
            raise TrtCompileError(f"Row {used[0]} holds tokens. Call release() for it first.")
        count, length = hidden.shape[:2]
        mask = self._mask(mask, hidden) if self.reads_text else None
        projected = self._parts["projections"](self._padded(hidden.to(self._device)))
        cut = {name: x[:count, :, :length] for name, x in projected.items()}
        self.rows.set_source(rows, cut, mask)

    def _mask(self, given: torch.Tensor | None, source: torch.Tensor) -> torch.Tensor:
        if given is None:
            return torch.ones(source.shape[:2], dtype=torch.bool, device=self._device)
        check_mask_shape(given, source)
        return given.to(self._device, torch.bool)

    def _padded(self, x: torch.Tensor) -> torch.Tensor:
        """To a compiled number of rows, and for text to a compiled length."""
        self.check_batch(len(x))
        count, length = x.shape[:2]
        options = self._source_shapes
        if not self.reads_text:
            options = sorted((shape.rows, length) for shape in self.rows.shapes)
        for rows, width in options:
            if rows >= count and width >= length:
                return F.pad(x, (0, 0) * (x.ndim - 2) + (0, width - length, 0, rows - count))
        raise ProfileError(
            f"The encoder's input has {length} tokens, but max_length is "
            f"{self.rows.max_length}. Truncate it, or compile for a greater max_length."
        )

    def _tokens(self, given: Any) -> tuple[torch.Tensor, list[int]]:
        """Padded on the left, and each row's length. A tensor on a GPU is not read."""
        if torch.is_tensor(given):
            _check_form(given)
            if given.is_cpu:
                self.check_tokens(given)
            return given.long(), [given.shape[1]] * len(given)
        try:
            lines = [x.tolist() if hasattr(x, "tolist") else x for x in given]
            counts = list(map(len, lines))
            padded = [[0] * (max(counts) - len(x)) + [*map(operator.index, x)] for x in lines]
        except TypeError:
            counts = []
        if not counts or not min(counts):
            raise TrtCompileError(
                "step() takes a [rows, tokens] tensor, or a list with a list of one or more token "
                f"ids for each row, not {given!r:.60}."
            )
        self.check_tokens(ids := torch.tensor(padded, device="cpu"))
        return ids, counts


def _check_form(ids: torch.Tensor) -> None:
    if ids.ndim != 2 or not ids.numel() or ids.dtype not in (torch.int32, torch.int64):
        raise TrtCompileError(
            "Expected token ids of shape [rows, tokens], with at least one of each, not "
            f"{ids.dtype} of shape {list(ids.shape)}."
        )


def check_mask_shape(mask: Any, ids: torch.Tensor) -> None:
    if not torch.is_tensor(mask):
        raise TrtCompileError(
            f"The attention mask is a {type(mask).__name__}. Pass a tensor, as a tokenizer gives "
            "with return_tensors='pt'."
        )
    if mask.shape != ids.shape[:2]:
        raise TrtCompileError(
            f"The attention mask has shape {list(mask.shape)}, but it needs that of the tokens, "
            f"{list(ids.shape[:2])}."
        )

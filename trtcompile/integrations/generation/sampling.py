"""Greedy and sampled decoding, with the next step already running while the host reads a token."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Sampled(NamedTuple):
    sequences: torch.Tensor
    scores: tuple[torch.Tensor, ...] | None
    logits: tuple[torch.Tensor, ...] | None


class _Mailbox:
    """Brings one step's tokens to the host, without waiting for the work that is queued later."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self._device, on_gpu = device, device.type == "cuda"
        self._tokens = torch.empty(rows, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        self._ended = torch.empty(rows, dtype=torch.bool, device="cpu", pin_memory=on_gpu)
        self._arrival = torch.cuda.Event() if on_gpu else None

    def send(self, tokens: torch.Tensor, ended: torch.Tensor) -> None:
        self._tokens.copy_(tokens, non_blocking=True)
        self._ended.copy_(ended, non_blocking=True)
        if self._arrival:
            self._arrival.record(torch.cuda.current_stream(self._device))

    def receive(self) -> tuple[torch.Tensor, bool]:
        if self._arrival:
            self._arrival.synchronize()
        return self._tokens.clone(), bool(self._ended.all())


def sample(
    logits: torch.Tensor,
    advance: Callable[[torch.Tensor], torch.Tensor],
    sequences: torch.Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
) -> Sampled:
    """Continues `sequences`, whose next `logits` are given. `advance` feeds each row one token.

    Each step is queued before the host learns whether it is needed, so the GPU never waits for
    that answer, and one step may be wasted. Processors, criteria, the streamer and the random
    generator see just what they see in transformers' own loop.
    """
    device, keeps = sequences.device, config.return_dict_in_generate
    scores: Any = () if keeps and config.output_scores else None
    raw: Any = () if keeps and config.output_logits else None
    filler = _filler(criteria, config)
    ended = torch.zeros(len(sequences), dtype=torch.bool, device=device)
    mailbox = _Mailbox(len(sequences), device)
    while True:
        logits = logits.to(device, torch.float32)
        processed = processors(sequences, logits)
        scores = None if scores is None else (*scores, processed)
        raw = None if raw is None else (*raw, logits)
        if config.do_sample:
            tokens = torch.multinomial(processed.softmax(-1), 1)[:, 0]
        else:
            tokens = processed.argmax(-1)
        if filler is not None:
            tokens = tokens.masked_fill(ended, filler)
        sequences = torch.cat([sequences, tokens[:, None]], 1)
        ended = ended | criteria(sequences, scores)
        mailbox.send(tokens, ended)
        if has_room := sequences.shape[1] < config.max_length:
            logits = advance(tokens[:, None])
        arrived, is_done = mailbox.receive()
        if streamer is not None:
            streamer.put(arrived)
        if is_done or not has_room:
            break
    if streamer is not None:
        streamer.end()
    return Sampled(sequences, scores, raw)


def _filler(criteria: Any, config: Any) -> int | None:
    """What a row is continued with once it has ended, if the model has an end token."""
    if not any(hasattr(criterion, "eos_token_id") for criterion in criteria):
        return None
    token = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
    return None if token is None else int(torch.as_tensor(token).flatten()[0])

"""The device memory that the engines of one model share, and the order in which they use it."""

import threading
import weakref

import torch

from trtcompile.runtime import cuda

#: TensorRT requires this alignment of every binding.
ALIGNMENT = 256


class Block:
    """Device memory that torch reuses only after every stream that used it has moved on."""

    def __init__(self, size: int, device: torch.device) -> None:
        with torch.inference_mode(False):  # or no view could be written outside that mode
            self._memory = torch.empty(max(size, ALIGNMENT), dtype=torch.uint8, device=device)
        self._streams: set[int] = set()
        self.address = self._memory.data_ptr()
        self.size = self._memory.numel()

    def view(self, offset: int, like: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False):
            return self._memory[offset : offset + like.nbytes].view(like.dtype).view(like.shape)

    def use_on(self, stream: int) -> None:
        if stream not in self._streams:
            self._memory.record_stream(torch.cuda.current_stream(self._memory.device))
            self._streams.add(stream)


class Workspace:
    """Scratch and staging memory. Holding `lock` and passing `fence` grants their use."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = threading.Lock()
        self.on_device = cuda.OnDevice(device.index)
        with self.on_device, cuda.beside_captures():
            self.fence = cuda.Fence()
            self.side_stream = cuda.Stream()
        self._scratch, self._staging = Block(0, device), Block(0, device)
        self._blocks: list[weakref.ref[Block]] = []

    @property
    def bytes(self) -> int:
        """With the older blocks that graphs still use."""
        return sum(block.size for held in self._blocks if (block := held()))

    # A graph keeps the blocks that it was captured with, so growing drops no graph.

    def scratch(self, size: int) -> Block:
        if self._scratch.size < size:
            self._scratch = self._allocate(size)
        return self._scratch

    def staging(self, size: int) -> Block:
        if self._staging.size < size:
            self._staging = self._allocate(1 << (size - 1).bit_length())
        return self._staging

    def _allocate(self, size: int) -> Block:
        self._blocks.append(weakref.ref(block := Block(size, self.device)))
        return block

"""A hand-built TensorRT network that runs on the reference evaluator."""

import pytest
import torch

from trtcompile.reference.evaluator import Evaluator
from trtcompile.target.library import checked, logger, trt, trt_dtype


class HandBuilt:
    """Forwards `add_*` to a real network, and remembers example inputs and weights."""

    def __init__(self):
        self.builder = trt.Builder(logger())
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self.network = self.builder.create_network(flags)
        self.inputs = {}
        self.weights = {}

    def __getattr__(self, name):
        return getattr(self.network, name)

    def input(self, value, dtype=None, dynamic=()):
        value, name = torch.as_tensor(value, dtype=dtype), f"input{len(self.inputs)}"
        self.inputs[name] = value
        shape = [-1 if axis in dynamic else size for axis, size in enumerate(value.shape)]
        return self.network.add_input(name, trt_dtype(value.dtype), shape)

    def constant(self, value, dtype=None):
        value = torch.as_tensor(value, dtype=dtype)
        layer = self.network.add_constant(tuple(value.shape), self.borrow(value))
        self.weights[layer.name] = [value]
        return layer.get_output(0)

    def borrow(self, value):
        return trt.Weights(trt_dtype(value.dtype), value.data_ptr(), value.numel())

    def evaluator(self, *layers):
        with checked("mark the outputs"):
            for layer in layers:
                for i in range(layer.num_outputs):
                    self.network.mark_output(layer.get_output(i))
        return Evaluator(self.network, self.weights)

    def run(self, *layers):
        outputs = self.evaluator(*layers)(self.inputs)
        return outputs[0] if len(outputs) == 1 else outputs


@pytest.fixture
def net():
    return HandBuilt()

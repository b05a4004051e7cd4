"""Every private name of torch that trtcompile uses.

A name that torch drops fails at its first use. A function that relies on a convention, such as how
export names a node, would instead give a wrong answer, so tests/test_torch_internals.py tests each.
"""

import importlib
import operator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OperatorBase as OperatorBase
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._prims_common import is_contiguous_or_false as is_contiguous_or_false
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from trtcompile.torch_internals.accessors import composite_kernel as composite_kernel
from trtcompile.torch_internals.accessors import executorch_data_store as executorch_data_store
from trtcompile.torch_internals.accessors import inner_tensors as inner_tensors
from trtcompile.torch_internals.accessors import is_composite as is_composite
from trtcompile.torch_internals.accessors import is_erased as is_erased
from trtcompile.torch_internals.accessors import is_profiling as is_profiling
from trtcompile.torch_internals.accessors import is_quantized_wrapper as is_quantized_wrapper
from trtcompile.torch_internals.accessors import named_inner_tensors as named_inner_tensors
from trtcompile.torch_internals.accessors import own_buffers as own_buffers
from trtcompile.torch_internals.accessors import schema as schema
from trtcompile.torch_internals.accessors import storage_id as storage_id
from trtcompile.torch_internals.dynamo_state import DynamoCall as DynamoCall
from trtcompile.torch_internals.dynamo_state import constant_for_dynamo as constant_for_dynamo
from trtcompile.torch_internals.dynamo_state import dynamo_contexts as dynamo_contexts
from trtcompile.torch_internals.dynamo_state import is_buffer_source as is_buffer_source
from trtcompile.torch_internals.dynamo_state import marked_maximum as marked_maximum
from trtcompile.torch_internals.dynamo_state import needs_one_graph as needs_one_graph
from trtcompile.torch_internals.exported_programs import answering_guards as answering_guards
from trtcompile.torch_internals.exported_programs import (
    is_buffer_assignment as is_buffer_assignment,
)
from trtcompile.torch_internals.exported_programs import is_vmap_step as is_vmap_step
from trtcompile.torch_internals.exported_programs import original_symbol as original_symbol
from trtcompile.torch_internals.exported_programs import saved_guards as saved_guards
from trtcompile.torch_internals.exported_programs import (
    with_constants_as_buffers as with_constants_as_buffers,
)
from trtcompile.torch_internals.exported_programs import with_graph as with_graph
from trtcompile.torch_internals.exported_programs import (
    without_effect_tokens as without_effect_tokens,
)
from trtcompile.torch_internals.rnn_tracing import RNNS as RNNS
from trtcompile.torch_internals.rnn_tracing import rnn_results as rnn_results
from trtcompile.torch_internals.rnn_tracing import rnns_as_loops as rnns_as_loops
from trtcompile.torch_internals.synchronization import (
    is_any_thread_synchronizing as is_any_thread_synchronizing,
)
from trtcompile.torch_internals.synchronization import (
    unwrap_synchronization as unwrap_synchronization,
)
from trtcompile.torch_internals.synchronization import wrap_synchronization as wrap_synchronization
from trtcompile.torch_internals.tracing_state import is_tracing_with_fakes as is_tracing_with_fakes
from trtcompile.torch_internals.tracing_state import outside_tracing as outside_tracing
from trtcompile.torch_internals.tracing_state import resetting_mode_flags as resetting_mode_flags
from trtcompile.torch_internals.tracing_state import tracing_alone as tracing_alone

pytree = _pytree
autocast_disabled = torch._C._DisableAutocast
subclasses_disabled = torch._C.DisableTorchFunctionSubclass
#: Unlike torch.compiler.disable, this imports Dynamo only when called, and wraps only once.
hidden_from_dynamo = torch._disable_dynamo
assume = torch._check
detect_fake_mode = torch._guards.detect_fake_mode
sym_sqrt = torch._sym_sqrt  # type: ignore[attr-defined]
address_of = torch._C.TensorBase.data_ptr
version_of = operator.attrgetter("_version")
SET_GRAD_ENABLED = torch._C._set_grad_enabled
#: What Dynamo records for `x.data`.
GET_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]

#: Imported on first use: these need sympy, Dynamo or a CUDA build, and a saved model may not.
_LAZY = {
    "FloorDiv": "torch.utils._sympy.functions:FloorDiv",
    "Max": "torch.utils._sympy.functions:Max",
    "Min": "torch.utils._sympy.functions:Min",
    "PythonMod": "torch.utils._sympy.functions:PythonMod",
    "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
    "bound_sympy": "torch.utils._sympy.value_ranges:bound_sympy",
    "decomposition_table": "torch._decomp:decomposition_table",
    "IntWrapper": "torch.export.dynamic_shapes:_IntWrapper",
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "inductor": "torch._inductor:compile",
    "dynamo_config": "torch._dynamo:config",
    "InstructionTranslator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "LocalSource": "torch._dynamo.source:LocalSource",
    "TensorProperty": "torch._dynamo.source:TensorProperty",
    "TensorPropertySource": "torch._dynamo.source:TensorPropertySource",
    "TracingContext": "torch._guards:TracingContext",
    "current_raw_stream": "torch._C:_cuda_getCurrentRawStream",
    "begin_allocating_to_pool": "torch._C:_cuda_beginAllocateCurrentStreamToPool",
    "end_allocating_to_pool": "torch._C:_cuda_endAllocateToPool",
    "release_pool": "torch._C:_cuda_releasePool",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = _LAZY[name].partition(":")
    globals()[name] = getattr(importlib.import_module(module), attribute)
    return globals()[name]

"""The kinds of model that break other compilers match eager, mutations included."""

import pytest
import torch
from hard_cases import CASES
from harness import DEVICE, assert_matches, compile_model, ranged
from torch.export.passes import move_to_device_pass

#: The ops that TensorRT cannot run, by the case that has them.
FALLBACKS = {
    "int_floor_divide_stays_int": {"lgamma"},
    # The number of rows depends on the mask's data, and export checks it at run time.
    "read_through_bool_mask": {"index", "mul", "sym_size", "ge", "le", "_assert_scalar"},
    "zero_dim_inputs_and_outputs": {"lgamma"},
    "size_consumed_after_break": {"fft_rfft", "fft_irfft"},
    "derived_size_enters_engine": {"lgamma"},
}


def spanning(calls):
    """An Input for each argument, whose range holds every call and whose optimum is the first."""
    for values in zip(*calls, strict=True):
        axes = zip(*(x.shape for x in values), strict=True)
        yield ranged([(min(sizes), sizes[0], max(sizes)) for sizes in axes], dtype=values[0].dtype)


@pytest.mark.parametrize("given", ["program", "module"])
@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, given):
    case = CASES[name]()
    if given == "program":
        # On CUDA, torch 2.11 cannot export grouped-query attention with named Dims.
        program = torch.export.export(
            case.module, case.calls[0], dynamic_shapes=case.dynamic_shapes
        )
        fast = compile_model(move_to_device_pass(program, DEVICE), engines=None, fallbacks=None)
    else:
        fast = compile_model(case.module, [*spanning(case.calls)], engines=None, fallbacks=None)
    fell_back = {op.removeprefix("aten.").split(".")[0] for op in fast.report.fallback_ops}
    assert fell_back == FALLBACKS.get(name, set()), fast.report
    fresh = CASES[name]()
    assert_matches(fast, fresh.module, *fresh.calls)

"""The kinds of model that break other compilers match eager, mutations included."""

import pytest
import torch
from hard_cases import CASES
from harness import DEVICE, assert_matches, compile_model, on_device

#: The ops that TensorRT cannot run, by the case that has them.
FALLBACKS = {
    "int_floor_divide_stays_int": {"lgamma"},
    # The number of rows depends on the mask's data, and export checks it at run time.
    "read_through_bool_mask": {"index", "mul", "sym_size", "ge", "le", "_assert_scalar"},
    "zero_dim_inputs_and_outputs": {"lgamma"},
    "size_consumed_after_break": {"fft_rfft", "fft_irfft"},
    "derived_size_enters_engine": {"lgamma"},
}


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    case = CASES[name]()
    example = on_device(case.calls[0])
    program = torch.export.export(
        case.module.to(DEVICE), example, dynamic_shapes=case.dynamic_shapes
    )
    fast = compile_model(program, engines=None, fallbacks=None)
    fell_back = {op.removeprefix("aten.").split(".")[0] for op in fast.report.fallback_ops}
    assert fell_back == FALLBACKS.get(name, set()), fast.report
    fresh = CASES[name]()
    assert_matches(fast, fresh.module, *fresh.calls)

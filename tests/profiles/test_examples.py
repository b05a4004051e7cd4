"""Made-up inputs."""

import torch

from trtcompile.profiles.examples import made_up
from trtcompile.profiles.input import Range
from trtcompile.profiles.table import InputSpec, ProfileTable


def test_a_large_input_has_no_two_rows_alike():
    shape = (3000, 1000)
    spec = InputSpec("x", torch.half, (tuple(Range(n, n, n) for n in shape),))
    (x,) = made_up(ProfileTable((None,), (spec,)), [shape], torch.device("cpu"))
    assert (x.shape, x.dtype) == (shape, torch.half)
    assert len(x[:, :8].unique(dim=0)) == len(x) and 0.99 < x.float().std() < 1.01

"""A program against the public names of 0.1.0. It stands for users' own, so it never changes."""

import inspect
import json

import pytest
import torch
from torch import nn

import trtcompile
import trtcompile.cli

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROFILES = [
    {"name": "one", "shape": (1, 4)},
    {"name": "many", "min_shape": (1, 4), "opt_shape": (4, 4), "max_shape": (8, 4)},
]
OPTIONS = {
    "min_block_size": 1,
    "torch_executed_ops": [torch.ops.aten.sin],
    "require_full_compilation": False,
    "dryrun": False,
    "precision": None,
    "weight_dtype": None,
    "workspace_size": 0,
    "optimization_level": 3,
    "compute_capabilities": [],
    "profiling_verbosity": "detailed",
    "verify": False,
    "debug_dir": None,
    "runtime": "auto",
    "cuda_graphs": True,
    "max_cuda_graphs": 8,
    "specialize_kernels": True,
    "auto_select_profiles": True,
    "cache": False,
    "cache_dir": None,
    "use_python_runtime": False,
    "enabled_precisions": {torch.float32},
}


class Model(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, device=DEVICE)
        self.register_buffer("stats", torch.zeros((), device=DEVICE))

    def forward(self, x, *, scale):
        self.stats += 1
        return {"y": super().forward(x * scale).sin()}


def test_the_program(tmp_path):
    model, rows = Model().eval(), trtcompile.Input(profiles=PROFILES, dtype=torch.float32)
    assert rows.dtype is torch.float32 and rows.profiles[1] == PROFILES[1]
    fast = trtcompile.compile(model, [rows], kwarg_inputs={"scale": 2}, **OPTIONS).to(DEVICE)
    fast.warmup()
    x, (engine,) = torch.ones(1, 4, device=DEVICE), fast.engines
    with trtcompile.optimization_profile(fast, "many"):
        torch.testing.assert_close(fast(x, scale=2), model(x, scale=2), rtol=1e-3, atol=1e-3)
    assert isinstance(fast, nn.Module) and fast.stats == 1 and [*fast.state_dict()] == ["stats"]
    assert (engine.num_optimization_profiles, engine.active_profile_index) == (2, 1)
    assert isinstance(engine.plan, bytes) and engine.auto_select_profiles
    engine.set_active_profile(0)
    engine.auto_select_profiles, engine.nvtx_verbosity = True, "none"
    assert fast.report.fallback_ops == ["aten.sin.default"] and "engine_0" in str(fast.report)
    assert {"runtime", "engines", "fallbacks"} <= json.loads(fast.report.to_json()).keys()
    with pytest.raises(trtcompile.ProfileError) as refusal:
        fast(torch.ones(9, 4, device=DEVICE), scale=2)
    assert isinstance(refusal.value, ValueError)
    assert isinstance(refusal.value, trtcompile.TrtCompileError)

    trtcompile.save(module=fast, path=(path := tmp_path / "model.trtc"), external_data=True)
    assert trtcompile.load(path=path, device=DEVICE, cuda_graphs=False).stats == 1
    assert trtcompile.cli.main(["inspect", str(path), "--json"]) == 0

    (advisor := trtcompile.ProfileAdvisor()).record(x, scale=2)
    inputs, kwarg_inputs = advisor.suggest(max_profiles=2)
    assert inputs[0].profiles[0]["opt_shape"] == (1, 4) and kwarg_inputs == {"scale": 2}


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("compile", "model inputs kwarg_inputs"),
        ("Input", "shape min_shape opt_shape max_shape profiles dtype"),
        ("optimization_profile", "module which"),
        ("refresh", "module"),
        ("converter", "ops"),
        ("StaticCacheLM", "model max_length batch_size"),
        ("profile", "module inputs kwarg_inputs profile runs"),
    ],
)
def test_parameters_keep_their_names_and_order(name, parameters):
    now, then = inspect.signature(getattr(trtcompile, name)).parameters, parameters.split()
    assert [name for name in now if name in then] == then


def test_the_other_names_remain():
    assert issubclass(trtcompile.Unsupported, trtcompile.TrtCompileError)
    assert issubclass(trtcompile.TrtCompileWarning, UserWarning)

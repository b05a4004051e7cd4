"""Other threads can run models, and compile them, while one thread compiles."""

import concurrent.futures
import threading

import pytest
import torch
from harness import DEVICE, assert_close, assert_matches, compile_model, on_device, ranged
from torch import nn

from trtcompile.frontend import compile as frontend

ROWS = ranged(((1, 4, 8), 8))


def stack(layers):
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))).eval().to(DEVICE)


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        yield threads


def test_models_are_served_in_the_middle_of_every_run_that_compiling_makes(pool):
    model, other, x = stack(2), stack(1), on_device(torch.randn(3, 8))
    served = (model, other, compile_model(other, [ROWS]))
    results, compiling = [], threading.current_thread()

    @torch.no_grad()
    def serve():
        return [f(x) for f in served]

    def interrupt(*_):
        if threading.current_thread() is compiling:
            results.append(pool.submit(serve).result(timeout=60))

    expected = serve()
    with nn.modules.module.register_module_forward_hook(interrupt):
        fast = compile_model(model, [ROWS])
    assert results
    assert_close(results, [expected] * len(results))
    assert_matches(fast, model, (x,))


def test_threads_compile_at_once(pool):
    before = nn.Module.__call__, nn.Module.__getattr__, max, torch.backends.cudnn.enabled
    models = [stack(10), stack(16), shared := stack(12), shared]
    compiled = list(pool.map(lambda model: compile_model(model, [ROWS], cache=False), models))
    assert before == (nn.Module.__call__, nn.Module.__getattr__, max, torch.backends.cudnn.enabled)
    assert not torch.compiler.is_compiling()
    for fast, model in zip(compiled, models, strict=True):
        assert_matches(fast, model, (torch.randn(3, 8),))


def test_builds_do_not_wait_for_one_another(pool, monkeypatch):
    both, compile_and_check = threading.Barrier(2, timeout=60), frontend.compile_and_check

    def meet(*args):
        both.wait()
        return compile_and_check(*args)

    monkeypatch.setattr(frontend, "compile_and_check", meet)
    models = [stack(1), stack(2)]
    for fast, model in zip(pool.map(compile_model, models, [[ROWS]] * 2), models, strict=True):
        assert_matches(fast, model, (torch.randn(3, 8),))


def test_random_numbers_that_another_thread_draws_are_not_drawn_again(pool):
    model, drawn = stack(1), []

    def interrupt(*_):
        drawn.append(pool.submit(lambda: torch.rand((), dtype=torch.float64).item()).result(60))

    with nn.modules.module.register_module_forward_hook(interrupt):
        compile_model(model, [ROWS])
    interrupt()
    assert len(set(drawn)) == len(drawn) > 2

"""Tells a miscompilation from rounding. It shares no code with the checks of `compile`."""

import torch

#: The RMS error that is allowed beyond a multiple of eager's, as a share of the result's size.
_SLACK = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 2e-2}


def fault(ours, eager, exact):
    """What is wrong with `ours`, or None.

    `exact` comes from the model in float64. `eager` comes from it in a type that rounds as the
    engine may, and so shows how far this model amplifies rounding.
    """
    if ours.shape != exact.shape:
        return f"its shape is {list(ours.shape)}, not {list(exact.shape)}"
    if count := int((~ours.isfinite()).sum()):
        return f"{count} of {ours.numel()} values are not finite"
    size = exact.abs() + exact.square().mean().sqrt().clamp(min=0.1)

    def errors(x):
        error = (x.double() - exact).abs() / size
        return float(error.square().mean().sqrt()), float(error.max())

    (rms, worst), (eager_rms, eager_worst) = errors(ours), errors(eager)
    slack = _SLACK[eager.dtype]
    # A float16 convolution sums in float16, and has about seven times eager's error.
    if rms <= slack + 10 * eager_rms and worst <= 8 * slack + 15 * eager_worst:
        return None
    return (
        f"RMS error {rms:.2g} (eager {eager_rms:.2g}), "
        f"worst {worst:.2g} (eager {eager_worst:.2g}), in {list(ours.shape)}"
    )

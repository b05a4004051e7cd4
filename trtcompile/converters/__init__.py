"""One converter per op, in one file per family. Importing a family registers it."""

from trtcompile.converters import (  # noqa: F401
    attention,
    convolution,
    creation,
    indexing,
    linear,
    normalization,
    pointwise,
    pooling,
    reduction,
    shape,
)

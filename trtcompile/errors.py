"""The exceptions and the warning that trtcompile raises."""


class TrtCompileError(Exception):
    """Base of every error that trtcompile raises."""


class ProfileError(TrtCompileError, ValueError, RuntimeError):
    """A profile is malformed or unknown, or a shape fits none."""


class HarmfulPadding(ProfileError):
    """Padding to a bucket would change a result."""


class OutOfRangeError(TrtCompileError, IndexError):
    """Under `check_indices`, an index or a cache position lies outside its tensor."""


class Unsupported(TrtCompileError):
    """Raised by a converter that cannot match eager; the op then stays in PyTorch."""


class TensorRTError(TrtCompileError):
    """TensorRT or the CUDA driver refused a call."""


class FrozenWeights(TrtCompileError, RuntimeError):
    """The engines cannot take these weights without a new build."""


class Mismatch(TrtCompileError):
    """A compiled model does not compute what the original does."""


class TrtCompileWarning(UserWarning):
    """The model works, but probably not as its author meant."""

"""`CompiledMethod`: what `compile` returns for a method of a module."""

from typing import Any

from trtcompile.runtime.module import CompiledModule


class CompiledMethod:
    """Has the members of a compiled module, but is none.

    `vae.decode = module` would register a submodule, and calls would still reach the old method.
    """

    def __init__(self, module: CompiledModule) -> None:
        self.__self__ = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__self__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__self__, name)

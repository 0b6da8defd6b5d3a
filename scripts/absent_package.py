"""Stands in for a package that ComfyUI's server imports but no GPU check uses, and that is too large to bundle.

gpu_check.py copies this file under each such name. Every submodule and name exists, and does nothing.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _InertType(type):
    def __getattr__(cls, name: str) -> type:
        return _anything(name)

    def __getitem__(cls, key: object) -> type:
        return cls


class _Inert(metaclass=_InertType):
    """Serves as a base class, a function, a decorator and a type."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __call__(self, *args: object, **kwargs: object) -> "_Inert":
        return self

    def __getattr__(self, name: str) -> type:
        return _anything(name)


def _anything(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _InertType(name, (_Inert,), {})


class _Submodules:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_ours = name.startswith(f"{__name__}.")
        return ModuleSpec(name, self, is_package=True) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _anything


__path__: list[str] = []
__getattr__ = _anything
sys.meta_path.append(_Submodules())

"""Tell the user's code from that of libraries."""

import inspect
import sys
from functools import cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

MODEL_LIBRARIES = frozenset({"torch", "torchvision", "timm", "transformers", "peft", "bitsandbytes", "learnkit"})
"""Their modules treat a batch's rows alike, and read no Python state but their own attributes."""

# transformers wraps its layers with `kernels`.
_KNOWN_PACKAGES = frozenset({*MODEL_LIBRARIES, "kernels", "numpy", *sys.stdlib_module_names} - {"__main__"})
_CORE_PACKAGES = ("learnkit", "torch", "numpy", "pandas", "transformers")  # Libraries, even in a source checkout.


def packages_of(code: Any) -> set[str]:
    """Of a class, an object's class, or a function and the one that it decorates."""
    if isinstance(code, (partial, MethodType)):
        return packages_of(code.func if isinstance(code, partial) else code.__func__)
    if isinstance(code, FunctionType):
        inner = inspect.unwrap(code)
        return {module_of(code).partition(".")[0]} | (set() if inner is code else packages_of(inner))
    return {module_of(code if isinstance(code, type) else type(code)).partition(".")[0]}


def is_from(package: str, code: Any) -> bool:
    """A decorator of another known library makes no difference."""
    return package in packages_of(code) and is_known(code)


def is_known(code: Any) -> bool:
    """Whether it is from Python, NumPy or one of `MODEL_LIBRARIES`."""
    return packages_of(code) <= _KNOWN_PACKAGES


def module_of(code: FunctionType | type | ModuleType) -> str:
    """A function's own `__module__` may be that of the function that it wraps."""
    if isinstance(code, FunctionType):
        return str(code.__globals__.get("__name__"))
    return str(code.__name__ if isinstance(code, ModuleType) else code.__module__)


def is_users(code: FunctionType | type | ModuleType) -> bool:
    """Whether it is from a script, a notebook or a checkout, rather than from an installed library."""
    return not is_core(code) and not _is_installed(module_of(code))


def is_core(code: FunctionType | type | ModuleType) -> bool:
    """Whether it is from Python or a library that learnkit builds on. Other installed code may still be the user's."""
    return (package := module_of(code).partition(".")[0]) in _CORE_PACKAGES or package in sys.stdlib_module_names


@cache
def _is_installed(module: str) -> bool:
    return module != "__main__" and "-packages" in str(getattr(sys.modules.get(module), "__file__", ""))

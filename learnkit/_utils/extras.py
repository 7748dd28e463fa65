"""The check with which each application starts."""

from importlib.util import find_spec


def require(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise ModuleNotFoundError(
            f'learnkit.{extra} needs {", ".join(missing)}. In your clone of learnkit, run: pip install ".[{extra}]"',
            name=missing[0],
        )

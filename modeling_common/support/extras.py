"""The error for an optional package that isn't installed."""

from importlib.util import find_spec


def require_extra(package: str, extra: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise ImportError(
            f"{purpose} needs the {package} package, which comes with the {extra} extra. "
            f"In this library's folder, run: pip install '.[{extra}]'"
        )

"""The optional packages behind quantising and ExecuTorch."""

from importlib.util import find_spec


def require_extra(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise ImportError(
            f"{purpose} needs the {package} package, which comes with the executorch extra. "
            "In this library's folder, run: pip install '.[executorch]'"
        )

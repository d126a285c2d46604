import pytest

for package in ("fastapi", "uvicorn", "llguidance", "psutil", "openai", "jsonschema"):
    pytest.importorskip(package)


@pytest.fixture(scope="package")
def served(checkpoint):
    from .servers import running

    with running(checkpoint) as server:
        yield server

"""The `kernels` fixture sends the wrappers' launches to each build of the kernels in turn."""

import functools
import platform
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from fa_models.modeling_common.kernels.cpu import library

HERE = Path(__file__).parent
SOURCES = HERE.parents[2] / "modeling_common" / "kernels" / "cpu" / "csrc"
SANITISE = ("g++", "-Og", "-fsanitize=address")  # unrolled and checked, a kernel takes minutes to compile
FOR_ARM = ("aarch64-linux-gnu-g++", "-O3", "-static")
# name: (compiler command, emulator, instruction set, lanes of the portable path)
BUILDS = {
    **{f"asan-{name}": (SANITISE, (), index, 4) for index, name in enumerate(library.SUPPORTED_SETS)},
    "asan-16-lanes": (SANITISE, (), 0, 16),  # AVX-512's shapes, without its instructions
    "arm": (FOR_ARM, ("qemu-aarch64", "-cpu", "cortex-a72"), 0, 4),  # a processor without sdot
    "arm-sdot": (FOR_ARM, ("qemu-aarch64",), 1, 4),
}


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    @functools.cache
    def run(compiler, *arguments):
        output = tmp_path_factory.mktemp("kernels") / "built"
        flags = ["-std=c++17", "-fopenmp", "-ffp-contract=fast", "-Wno-psabi", f"-I{SOURCES}"]
        subprocess.run([*compiler, *flags, *arguments, "-o", output], check=True)
        return output

    def compile_driver(compiler, lanes):
        objects = [
            run(compiler, "-c", source, *([f"-DFA_LANES={lanes}"] if source.stem.endswith("portable") else []))
            for source in (*HERE.glob("*.cpp"), *SOURCES.glob("*.cpp"))
        ]
        return run(compiler, *objects)

    return compile_driver


@pytest.fixture(params=[*library.SUPPORTED_SETS, *(pytest.param(name, marks=pytest.mark.slow) for name in BUILDS)])
def kernels(request, build, monkeypatch):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    if request.param in library.SUPPORTED_SETS:
        monkeypatch.setattr(library, "_instruction_set", library.SUPPORTED_SETS.index(request.param))
        yield
        return
    compiler, emulator, instruction_set, lanes = BUILDS[request.param]
    if platform.system() != "Linux" or not all(shutil.which(tool) for tool in (compiler[0], *emulator[:1])):
        pytest.skip(f"needs Linux and {' and '.join((compiler[0], *emulator[:1]))}")
    with subprocess.Popen([*emulator, build(compiler, lanes)], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        monkeypatch.setattr(library.thread_state, "recorder", functools.partial(send, driver, instruction_set))
        yield
    assert driver.returncode == 0


def send(driver, instruction_set, launch, tensors):
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    contents = [torch.empty(0, dtype=torch.uint8).set_(storage).numpy() for storage in storages.values()]
    owners = {tensor.data_ptr(): tensor.untyped_storage().data_ptr() for tensor in tensors}
    pointers = [
        struct.pack("3q", word, list(storages).index(owners[value]), value - owners[value])
        for word, value in enumerate(struct.unpack(f"{len(launch) // 8}q", launch)[2:])
        if value in owners
    ]
    header = struct.pack("4q", instruction_set, torch.get_num_threads(), len(storages), len(pointers))
    sized = [struct.pack("q", len(content)) + content.tobytes() for content in contents]
    driver.stdin.write(b"".join([header, launch, *sized, *pointers]))
    driver.stdin.flush()
    assert driver.stdout.read(8) == bytes(8), "the driver stopped: see its report on stderr"
    for content in contents:
        assert driver.stdout.readinto(content) == len(content)

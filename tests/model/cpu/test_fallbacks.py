"""Whichever CPU kernels or fallbacks a machine uses, the model's logits match transformers'."""

import ctypes
import logging
import os
import shutil
import weakref
from contextlib import contextmanager

import pytest
import torch

from serve_app import LLM
from serve_app.model.config import ModelConfig
from serve_app.model.cpu import backend, compiler, native, products
from serve_app.model.cpu.backend import CompiledBackend, cpu_backend
from serve_app.model.weights import Matrix

pytestmark = pytest.mark.slow

PROMPT = list(range(1000, 1070))
CONFIG = ModelConfig(
    vocab_size=8, width=64, layers=1, heads=2, inner=256, rotary_dim=8, context=64, eos_token_id=0
)
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")


@pytest.fixture(scope="module")
def expected(tiny_folder):
    from transformers import GPTJForCausalLM

    with torch.no_grad():
        return GPTJForCausalLM.from_pretrained(tiny_folder)(torch.tensor([PROMPT])).logits[0, -1]


@pytest.fixture
def check(tiny_folder, expected):
    def run(limit=1e-4, **settings):
        llm = LLM(tiny_folder, device="cpu", **settings)
        (output,) = llm.generate(PROMPT, max_tokens=1, logits=True)
        error = (torch.from_numpy(output.logits[0]) - expected).norm() / expected.norm()
        assert error < limit
        return llm._engine.describe()

    return run


@pytest.fixture
def compiler_named(monkeypatch):
    monkeypatch.setattr(native, "kernels", native.kernels.__wrapped__)
    return lambda name: monkeypatch.setenv("CC", name)


PRECISIONS = pytest.mark.parametrize(
    ("limit", "settings"),
    [
        (1e-4, {"dtype": "float32"}),
        (0.03, {"dtype": "bfloat16"}),
        (0.004, {"dtype": "float16"}),
        (0.04, {"quantize": "int8"}),
        (0.05, {"quantize": "int8", "dtype": "bfloat16"}),
    ],
)


@needs_compiler
@PRECISIONS
@pytest.mark.parametrize("pack", [True, False])
def test_the_compiled_paths_are_chosen(check, limit, settings, pack, caplog):
    assert "attention: compiled" in check(limit, pack_weights=pack, **settings)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@PRECISIONS
def test_without_a_compiler(check, limit, settings, compiler_named, caplog):
    compiler_named("no-such-compiler")
    assert "compiled" not in check(limit, **settings)
    assert "no C compiler named no-such-compiler" in caplog.text


def test_with_a_failing_compiler_and_no_onednn(check, compiler_named, monkeypatch, caplog):
    def missing(*_):
        raise RuntimeError("this torch was built without oneDNN")

    compiler_named("false")
    monkeypatch.setattr(backend, "onednn_product", missing)
    assert "products: plain torch; attention: plain torch" in check()
    assert "false failed" in caplog.text


@needs_compiler
@pytest.mark.parametrize(
    ("owner", "method", "factor"),
    [
        (products.CompiledLinear, "__call__", torch.nan),
        (CompiledBackend, "attend_and_activate", 1.01),
    ],
)
def test_kernels_that_disagree_are_not_used(check, monkeypatch, caplog, owner, method, factor):
    right = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: right(*arguments) * factor)
    assert "compiled" not in check()
    assert "differs from plain torch" in caplog.text


FAULTS = {
    "few_rows": ("matmul_skinny.c", "t[p].fresh = !word", "t[p].fresh = few_rows || !word"),
    "many_rows": ("matmul_int4.c", "= scale_of(group, v)", "= scale_of(group, many_rows ? 0 : v)"),
    "four_rows": ("vector.h", "case 4:", "case 4: if (four_rows) function(3, __VA_ARGS__); else"),
    "several_threads": (
        "matmul.c",
        "panel = first_panel +",
        "panel = several_threads && me->threads > 1 ? 0 : first_panel +",
    ),
}
"""Maps a variable to the file, the right code, and code that is wrong if the variable is set."""


@contextmanager
def switched_on(library, variable):
    switch = ctypes.c_int.in_dll(library, variable)
    switch.value = 1
    try:
        yield
    finally:
        switch.value = 0


@pytest.fixture(scope="module")
def library_with_faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    sources = shutil.copytree(compiler.SOURCES, folder / "sources")
    for variable, (name, right, wrong) in FAULTS.items():
        text = (sources / name).read_text()
        assert text.count(right) == 1
        declaration = f"__attribute__((weak)) int {variable};"
        (sources / name).write_text(f"{declaration}\n{text.replace(right, wrong)}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "SOURCES", sources)
        patch.setenv("XDG_CACHE_HOME", str(folder))
        return native.kernels.__wrapped__("-march=haswell")


@needs_compiler
@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs a processor with AVX2")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_one_path_is_found(library_with_faults, set_threads, fault):
    set_threads(2)
    cpu = torch.device("cpu")
    compiled = CompiledBackend(CONFIG, cpu, torch.bfloat16, library=library_with_faults)
    assert compiled.fault() is None
    with switched_on(library_with_faults, fault):
        assert "differs from plain torch" in compiled.fault()


@pytest.fixture
def amx(monkeypatch, plain_amx):
    """The library with AMX in plain C, which takes the place of the default build."""
    load = native.load_library
    monkeypatch.setattr(native, "kernels", native.kernels.__wrapped__)
    monkeypatch.setattr(native, "load_library", lambda *flags: load(*flags) if flags else plain_amx)
    return plain_amx


@needs_compiler
@pytest.mark.usefixtures("amx")
def test_amx_multiplies_every_precision_that_it_can(check):
    assert "products: compiled AMX kernel on packed weights;" in check(0.03, dtype="bfloat16")
    assert "products: compiled AMX kernel on packed weights;" in check(0.04, quantize="int8")


@needs_compiler
@pytest.mark.parametrize("fault", ["tiles_are_refused", "tiles_are_wrong"])
def test_amx_that_is_refused_or_wrong_leaves_the_vector_kernels(check, amx, fault):
    with switched_on(amx, fault):
        described = check(0.03, dtype="bfloat16")
    assert "attention: compiled" in described
    assert "AMX" not in described


@needs_compiler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8])
def test_unpacked_weights_are_used_in_place_and_packed_ones_let_go(dtype):
    scale = torch.ones(64) if dtype == torch.int8 else None
    matrix = Matrix(torch.ones(64, 64, dtype=dtype), torch.zeros(64), scale)
    activations = torch.float32 if dtype == torch.int8 else dtype
    shared = cpu_backend(CONFIG, activations, sinks=0, pack=False).linear(matrix)
    matrix.weight.fill_(2)
    torch.testing.assert_close(shared(torch.ones(1, 64)).float(), torch.full((1, 64), 128.0))
    if dtype != torch.float16:
        packed = cpu_backend(CONFIG, activations, sinks=0).linear(matrix)
        source = weakref.ref(matrix.weight)
        del matrix, shared
        assert source() is None
        torch.testing.assert_close(packed(torch.ones(1, 64)).float(), torch.full((1, 64), 128.0))


@needs_compiler
class TestCache:
    @pytest.fixture(autouse=True)
    def one_function(self, tmp_path, monkeypatch):
        monkeypatch.setattr(compiler, "SOURCES", tmp_path)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        (tmp_path / "answer.c").write_text("int answer(void) { return 1; }")

    def test_it_builds_once_for_each_source(self, tmp_path):
        compiler.load_library()
        (built,) = (tmp_path / "cache/gptj-serve").iterdir()
        inode = built.stat().st_ino
        assert compiler.load_library().answer() == 1
        assert built.stat().st_ino == inode
        (tmp_path / "answer.c").write_text("int answer(void) { return 2; }")
        assert compiler.load_library().answer() == 2

    def test_a_damaged_library_is_rebuilt(self, tmp_path, monkeypatch):
        compiler.load_library()
        (built,) = (tmp_path / "cache/gptj-serve").iterdir()
        damaged = tmp_path / "other/gptj-serve" / built.name
        damaged.parent.mkdir(parents=True)
        damaged.touch()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
        assert compiler.load_library().answer() == 1
        assert damaged.stat().st_size

    def test_a_cache_that_cannot_be_written_is_done_without(self, monkeypatch):
        monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
        assert compiler.load_library().answer() == 1

"""Other programs' quantised files, against transformers with the values that they stand for."""

import struct

import pytest
import torch

from serve_app.checkpoints.summary import summarise
from serve_app.cluster.preflight import check_start
from serve_app.loading import prepare
from serve_app.settings.engine import EngineSettings
from tests.checkpoints import builders
from tests.checkpoints.builders import IDS, assert_refused, assert_same_logits, logits
from tests.checkpoints.quantised_builders import Kind, save_ggml, save_gptq, save_hivemind
from tests.support.engines import load_engine, run


@pytest.fixture(scope="module")
def model():
    return builders.small_gptj(n_embd=64)


def assert_served(source, meant, scheme, **settings):
    engine = load_engine(source, **settings)
    (choice,) = run(engine, IDS[0].tolist(), max_tokens=0, return_logits=True)
    # A second rounding to 4 bits would be off by about 1.
    torch.testing.assert_close(torch.tensor(choice.prompt_logits), logits(meant), atol=0.02, rtol=0)
    assert engine.info.settings.quantize == scheme


@pytest.mark.slow
@pytest.mark.parametrize("version", [0, 1, 2])
@pytest.mark.parametrize("kind", ["F32", "F16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_ggml(model, tmp_path, out, kind, version):
    meant = save_ggml(model, file := tmp_path / "ggml-gpt4all-j.bin", Kind[kind], version)
    assert_served(file, meant, "int4" if kind.startswith("Q4") else "none")
    if kind != "Q4_1":  # Its offsets are rounded to float16 again.
        assert_same_logits(tmp_path, logits(meant), out)


@pytest.mark.parametrize("width", [32, 64])
@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1"])
def test_ggml_with_a_rows_scales_before_its_levels(tmp_path, kind, width):
    model = builders.small_gptj(n_embd=width)
    model.transformer.wte.weight.data[:40] = 0  # Rows that either order explains.
    meant = save_ggml(model, file := tmp_path / "ggml.bin", Kind[kind], 0, planar=True)
    assert_served(file, meant, "int4")


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
def test_ggml_with_transposed_matrices(model, tmp_path, out, kind):
    file = tmp_path / "ggml.bin"
    meant = save_ggml(model, file, Kind[kind], 0, planar=True, transposed=True)
    assert_served(file, meant, "none")
    assert_same_logits(file, logits(meant), out)


def test_ggml_is_known_before_ray_starts_and_to_inspect(model, tmp_path):
    save_ggml(model, tmp_path / "ggml-model-q4_0.bin", Kind.Q4_0)
    outlook = check_start(EngineSettings(model=str(tmp_path), device="cpu"))
    assert (outlook.config.width, outlook.scheme) == (64, "int4")
    summary = summarise(str(tmp_path), None, None)
    assert (summary.layout, summary.dtype) == ("ggml GPT-J", "q4_0")


def test_asking_for_int4_does_not_round_four_bit_values_again(model, tmp_path):
    meant = save_ggml(model, file := tmp_path / "ggml.bin", Kind.Q4_0)
    assert_served(file, meant, "int4", quantize="int4")
    _, parts = prepare(EngineSettings(model=str(file), quantize="int8"))
    assert list(parts)[1].expand.weight.dtype == torch.int8


@pytest.mark.parametrize(("number", "name"), [(4, "q4_2"), (12, "q4_K"), (77, "type 77")])
def test_other_ggml_types_are_refused_by_name(model, tmp_path, number, name):
    save_ggml(model, file := tmp_path / "ggml.bin", Kind.Q4_0, type_number=number)
    assert_refused(file, name)


def test_damaged_ggml_files(model, tmp_path):
    save_ggml(model, file := tmp_path / "ggml.bin", Kind.Q4_0)
    whole = file.read_bytes()
    for data, words in [
        (whole[:20], "truncated"),
        (whole[:-9], "cut short"),
        (whole[:28] + struct.pack("<i", 3002) + whole[32:], "version 3"),
        (whole[:32] + struct.pack("<i", 1) + whole[36:], "another architecture"),
        (whole[:40] + b"?" + whole[41:], "Token 0 is '?'"),
    ]:
        file.write_bytes(data)
        assert_refused(file, words)


@pytest.mark.parametrize(
    ("options", "scheme"),
    [
        ({}, "int4"),
        ({"group": 64, "form": "gptq_v2"}, "int4"),
        ({"group": 10**6}, "int4"),
        ({"group": 128, "early": True}, "int4"),
        ({"shuffled": True}, "none"),
        ({"group": 16}, "none"),
        ({"bits": 8}, "none"),
        ({"bits": 2}, "none"),
    ],
    ids=str,
)
def test_gptq(model, tmp_path, out, options, scheme):
    meant = save_gptq(model, folder := tmp_path / "gptq", **options)
    assert_served(folder, meant, scheme)
    assert "GPTQ" in summarise(str(folder), None, None).dtype
    if scheme == "none":
        assert_same_logits(folder, logits(meant), out)


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ({"form": "gptq_v2"}, {"format": "gptq_v2"}),
        ({"form": "gptq_v2", "sym": True}, {"sym": True}),
        ({"form": "gptq", "sym": True}, {"sym": True}),
        ({"form": "gptq", "sym": True}, {"sym": True, "format": "gptq_v2"}),
    ],
    ids=str,
)
def test_gptqs_version_is_told_by_either_name_or_by_symmetric_zeros(model, tmp_path, written, said):
    meant = save_gptq(model, folder := tmp_path / "gptq", **written)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32} | said
    builders.edit_json(folder / "config.json", quantization_config=settings)
    assert_served(folder, meant, "int4")
    settings |= {"format": "gptq_v2", "checkpoint_format": "gptq"}
    builders.edit_json(folder / "config.json", quantization_config=settings)
    assert_refused(folder, "checkpoint_format says gptq")


def test_gptq_of_three_bits_is_refused_by_name(model, tmp_path):
    save_gptq(model, folder := tmp_path / "gptq")
    three_bits = {"transformer.h.0.attn.q_proj.qweight": torch.zeros(6, 64, dtype=torch.int32)}
    builders.edit_tensors(folder / "model.safetensors", three_bits)
    assert_refused(folder, "3 bits")


@pytest.mark.parametrize("up", [None, 1, 2])
def test_hivemind(model, tmp_path, out, up):
    meant = save_hivemind(model, folder := tmp_path / "8bit", up)
    assert_served(folder, meant, "none")
    assert_same_logits(folder, logits(meant), out)

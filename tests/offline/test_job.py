import pytest

from serve_app.errors import GptjError
from serve_app.offline.job import load_job

PATHS = {"input": "in.jsonl", "output": "out.jsonl"}


@pytest.fixture
def load(tmp_path):
    def load(params, encoding="utf-8", **flags):
        (tmp_path / "job.yaml").write_text(params, encoding=encoding)
        return load_job(flags, str(tmp_path / "job.yaml"))

    return load


def test_flags_outrank_params_which_outrank_variables(load, monkeypatch):
    for name, value in {"MODEL": "variable", "DTYPE": "float16", "QUANTIZE": "int8"}.items():
        monkeypatch.setenv(f"GPTJ_{name}", value)
    job = load("model: file\ndtype: float32\ntext: hello", model="flag", **PATHS)
    assert (job.engine.model, job.engine.dtype, job.engine.quantize) == ("flag", "float32", "int8")
    assert job.settings.text is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_option_reads_its_value_by_its_own_type(load, encoding):
    job = load(
        "text: 007\r\nrevision: 1.10\r\nstop: [no, 'é, ']\r\nMax-Tokens: 010\r\nmin_p: 1e-2\r\n"
        "ignore_eos: yes\r\nlogit_bias: {5: -1}\r\nseed:\r\nearly_stopping: never\r\n",
        encoding,
    )
    options = job.options
    assert (job.settings.text, job.engine.revision, options.stop) == ("007", "1.10", ("no", "é, "))
    assert (options.max_tokens, options.min_p, options.ignore_eos) == (10, 0.01, True)
    assert (options.logit_bias, options.seed, options.early_stopping) == ({5: -1}, None, "never")


def test_saved_params_give_the_same_job(load):
    flags = {"text": "null\n\x85é", "stop": ["\n", "1"], "logit_bias": '{"5": 2}', "min_p": 1e-7}
    job = load_job(flags | {"soft_prompts": ["a.npy"], "soft_prompt": "0", "attention_window": 64})
    assert load(job.params()) == job


def test_saved_params_hold_no_password(load):
    job = load_job(PATHS | {"model": "https://me:secret@example.com/a.tar.zstd?signature=secret"})
    assert load(job.params()).engine.model == "https://example.com/a.tar.zstd"


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ("temprature: 0", "'temprature' is not an option; did you mean temperature"),
        ("n: 1\nN: 2", "line 2: not valid YAML: n is given twice"),
        ("a: [", "not valid YAML"),
        ("- n", "one `option: value` a line"),
        ("n: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("version: 2", "has version 2"),
        ("top_p: 2", "top_p: must be at most 1"),
        ("batch_size: 0", "batch_size: must be at least 1"),
        ("encoding: rot13", "not a text encoding"),
        ("score: true\nlogits: true", "cannot be combined with --logits"),
        ("score: true\nnum_beams: 4", "num_beams: does not apply to --score"),
    ],
)
def test_bad_params_name_the_cause(load, params, cause):
    with pytest.raises(GptjError, match=cause):
        load(params, **PATHS)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [({}, "either"), (PATHS | {"text": "a"}, "either"), ({"input": "a.csv"}, "OUTPUT is missing")],
)
def test_a_job_has_one_input_and_an_output(flags, cause):
    with pytest.raises(GptjError, match=cause):
        load_job(flags)


def test_a_schema_keeps_its_types_and_order_in_a_params_file(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "text: 007\nstructured_outputs:\n"
        "  json: {minimum: 1, enum: [1, '1', true], default: null}\n"
    )
    job = load_job({}, str(tmp_path / "job.yaml"))
    (tmp_path / "again.yaml").write_text(job.params())
    for one in (job, load_job({}, str(tmp_path / "again.yaml"))):
        schema = one.options.structured_outputs["json"]
        assert repr(schema) == "{'minimum': 1, 'enum': [1, '1', True], 'default': None}"
        assert one.settings.text == "007"

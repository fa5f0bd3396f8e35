import pytest

from benchmarks import gpu

ON_THE_CPU = ["--tiny", "--device", "cpu", "--dtype", "float32", "--tokens", "3"]
ON_A_GPU = ["--tiny", "--tokens", "16"]


@pytest.mark.parametrize(
    "arguments",
    [
        ON_THE_CPU,
        pytest.param(ON_A_GPU, marks=pytest.mark.gpu),
        pytest.param([*ON_A_GPU, "--quantize", "int8"], marks=pytest.mark.gpu),
    ],
)
def test_it_checks_the_logits_and_then_prints_both_batch_sizes(capsys, arguments):
    gpu.main(arguments)
    report = capsys.readouterr().out
    assert "Logits differ from transformers' by at most" in report
    rows = [line.split("|") for line in report.splitlines()[-2:]]
    assert [int(row[1]) for row in rows] == [1, 64]
    assert all(float(cell) > 0 for row in rows for cell in (row[2], row[3], row[5]))


def test_wrong_logits_are_not_timed(monkeypatch):
    right = gpu.Ours.forced_logits
    monkeypatch.setattr(gpu.Ours, "forced_logits", lambda *args: right(*args).roll(1, 0))
    with pytest.raises(SystemExit, match="nothing was timed"):
        gpu.main(ON_THE_CPU)

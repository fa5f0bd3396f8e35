"""`gptj eval --tasks` on local tasks, against the harness's `--model hf`, and its guide."""

import json
import re
import shlex
import sys
from pathlib import Path

import datasets
import lm_eval.evaluator
import pytest
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from tests.support.adapters import save_adapter
from tests.support.commands import gptj, one_line
from tests.support.engines import STORY, reference

pytestmark = pytest.mark.slow

GUIDE = Path(__file__).parents[3] / "docs/guides/measuring.md"
SENTENCES = STORY.strip().split(". ")
ITS_TASKS = Path(lm_eval.__file__).with_name("tasks")
LOCAL = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "passages.jsonl"}},
    "test_split": "test",
}
CHOICE = {"output_type": "multiple_choice", "doc_to_text": "text", "doc_to_target": "label"}
TASKS = [
    {"task": "lambada_openai", "include": str(ITS_TASKS / "lambada/lambada_openai.yaml")},
    {"task": "hellaswag", **CHOICE, "doc_to_choice": ["the end", "a", "it was"]},
    {"task": "whole", "output_type": "loglikelihood_rolling", "doc_to_target": "text"},
    {
        "task": "written",
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 8},
    },
    {"task": "risky", **CHOICE, "doc_to_choice": ["a", "b", "c"], "unsafe_code": True},
    {"task": "absent", **CHOICE, "dataset_kwargs": {"data_files": "absent.jsonl"}},
]
GROUPS = [
    {"group": "all", "task": ["lambada_openai", "hellaswag", "whole", {"task": "written"}]},
    {"group": "with_risky", "task": ["whole", {"group": "inner", "task": [{"task": "risky"}]}]},
]


@pytest.fixture(scope="module", autouse=True)
def project(folder, tmp_path_factory):
    """Work offline, in a folder with the models, the data and the tasks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path := tmp_path_factory.mktemp("project"))
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", path / "datasets")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        # The harness would spend seconds on listing the packages, and on each bootstrap.
        patch.setattr(lm_eval.evaluator, "add_env_info", lambda report: None)
        patch.setattr("lm_eval.api.metrics.bootstrap_stderr", quick_bootstrap)
        patch.setenv("DISABLE_MULTIPROC", "1")
        Path("my-model").symlink_to(folder)
        save_adapter(reference(folder), "runs/sentiment", target_modules=["fc_out"])
        rows = [{"text": text, "label": n % 3} for n, text in enumerate([*SENTENCES, STORY])]
        Path("passages.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        Path("my-tasks").mkdir()
        for task in [*({"doc_to_text": ""} | LOCAL | one for one in TASKS), *GROUPS]:
            if "include" in task:
                del task["doc_to_text"]
            Path(f"my-tasks/{task.get('group') or task['task']}.yaml").write_text(yaml.dump(task))
        yield


def quick_bootstrap(metric, values, iters, bootstrap=lm_eval.api.metrics.bootstrap_stderr):
    return bootstrap(metric, values, 100)


def by_hf(tasks, peft=None, **arguments):
    manager = TaskManager(include_path="my-tasks", include_defaults=False)
    model = HFLM("my-model", device="cpu", dtype="float32", peft=peft)
    return lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, **arguments)


def run_tasks(capsys, *arguments):
    return gptj(capsys, "eval", "--include-path", "my-tasks", "--tasks", *arguments)


def assert_same_figures(found, wanted):
    assert found["results"].keys() == wanted["results"].keys()
    for task, figures in wanted["results"].items():
        near = {n: pytest.approx(v, rel=1e-3) for n, v in figures.items() if isinstance(v, float)}
        assert found["results"][task] == figures | near


def test_every_kind_of_task_has_the_figures_and_rows_of_hf_and_peft(capsys):
    models = ["my-model", "runs/sentiment", "my-model,adapters=runs/sentiment"]
    ran = run_tasks(capsys, "all", *models, "--json", "--output", "all.jsonl")
    assert ran.code == 0, ran.err
    base, tuned = by_hf(["all"]), by_hf(["all"], "runs/sentiment")
    rows = list(map(json.loads, Path("all.jsonl").read_text().splitlines()))
    assert len(rows) == 3 * 4 * (len(SENTENCES) + 1)
    for found, wanted in zip(json.loads(ran.out)["models"], [base, tuned, tuned], strict=True):
        assert_same_figures(found, wanted)
        own = [row for row in rows if (row["model"], row["task"]) == (found["name"], "written")]
        for row, theirs in zip(own, wanted["samples"]["written"], strict=True):
            [text] = row["filtered_resps"]
            assert theirs["filtered_resps"] in ([text], [f"{text}\ufffd"])


def test_examples_a_chat_template_a_limit_and_confirmed_unsafe_code(capsys):
    flags = ["--num-fewshot", 1, "--rows", 3, "--apply-chat-template", "--confirm-run-unsafe-code"]
    ran = run_tasks(capsys, "lambada_openai,risky", "my-model", "--json", *flags)
    assert ran.code == 0, ran.err
    how = {"num_fewshot": 1, "limit": 3, "apply_chat_template": True}
    wanted = by_hf(["lambada_openai", "risky"], **how, confirm_run_unsafe_code=True)
    assert_same_figures(json.loads(ran.out)["models"][0], wanted)


def test_each_mistake_gets_one_line(capsys, without_its_tasks):
    Path("broken").mkdir()
    Path("broken/whole.yaml").write_text("task: whole\ndoc_to_text: Review: {{text}}\n")
    for arguments, words in [
        (["helaswag", "my-model"], "'helaswag' is unknown. Did you mean hellaswag?"),
        (["with_risky", "my-model"], "risky runs code that the model writes"),
        (["ris*", "my-model"], "risky runs code that the model writes"),
        (["whole", "my-model", "./nowhere"], "does not exist"),
        (["whole", "my-model", "--include-path", "none"], "none is not a folder"),
        (["whole", "my-model", "--include-path", "broken"], 'whole.yaml", line 2'),
        (["whole", "my-model", "--kl-tokens", 0], "--kl-tokens cannot be combined with --tasks"),
        (["whole", "my-model", "--template", "{a}"], "--template cannot be combined with --tasks"),
    ]:
        assert words in one_line(run_tasks(capsys, *arguments))
    ran = run_tasks(capsys, "absent", "my-model")
    assert (ran.code, ran.out) == (1, "") and re.search(r"error: .*absent\.jsonl.*\n$", ran.err)


@pytest.fixture
def without_its_tasks(monkeypatch):
    """Hide the harness's own task files, which take seconds to index."""
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", "my-model/manager.py")


def test_without_the_extra_the_error_says_how_to_install_it(capsys, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("serve_app.evaluation.harness")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "pip install -c constraints.txt '.[eval]'" in one_line(run_tasks(capsys, "a", "b"))


def test_the_guide(capsys):
    """Run the guide's examples as written, with local stand-ins for the two public tasks."""
    page = GUIDE.read_text("utf-8").partition("## `gptj bench`")[0]
    blocks = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    text, labels, _install, public, task_file, own, program = blocks
    reviews = ["I liked it,positive", "Broken,negative", "Too late,negative", "Fine,positive"]
    Path("reviews.csv").write_text("\n".join(["Review,Sentiment", *reviews]))
    Path("my-tasks/sentiment.yaml").write_text(task_file)

    def run(command):
        ran = gptj(capsys, *shlex.split(command)[1:])
        assert ran.code == 0, ran.err
        return ran.out

    assert "Bits per byte" in run(text) and Path("rows.jsonl").read_text().count("\n") == 3 * 4
    assert "correct labels in rows" in run(labels)
    shown = run(f"{public} --include-path my-tasks")
    assert re.search(r"Metric +my-model +my-model,quantize=int8 +runs/sentiment\n", shown)
    assert re.search(r"\nlambada_openai +0 +5 +perplexity( +[\d.]+ ± [\d.]+){3}\n", shown)
    wanted = by_hf(["sentiment"], num_fewshot=2)["results"]["sentiment"]
    assert re.search(rf"\nsentiment +2 +4 +acc +{wanted['acc,none']:.4f} ± ", run(own))
    exec(program, {})
    printed = capsys.readouterr().out.splitlines()[-1]
    assert float(printed) == by_hf(["sentiment"])["results"]["sentiment"]["acc,none"]

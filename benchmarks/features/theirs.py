"""Runs a load without this package: in transformers, PEFT, sentence-transformers and llguidance.

Inputs are sorted by length into batches, KV is reused wherever it can be, and the head runs only on
the rows that need it.
"""

from collections.abc import Callable
from functools import cached_property

import llguidance.hf
import numpy as np
import torch
from peft import PeftModel
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DynamicCache,
)

from benchmarks.features import processors
from benchmarks.features.answers import Answer
from benchmarks.features.caches import Rows, common_length, generate_in_window
from benchmarks.features.files import Files
from benchmarks.features.loads import LABELS, QUESTION, Load

_SCORED_ROWS = 256
"""The rows of logits that are made at a time, which keeps them near the processor's cache."""


def _in_batches(
    prompts: list[list[int]], size: int, run: Callable[[list[int]], list[Answer]], choices: int = 1
) -> list[Answer]:
    """Call `run` with the indices of each batch, and return the answers in the prompts' order."""
    order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
    found = [one for start in range(0, len(order), size) for one in run(order[start:][:size])]
    return [found[place * choices + n] for place in np.argsort(order) for n in range(choices)]


class Peer:
    """The peers' models. Each is loaded at its first use, which is a call that is not timed."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._tokenizer = AutoTokenizer.from_pretrained(files.model)
        self._tokenizer.pad_token = self._tokenizer.eos_token
        self._matchers = {}

    def _load(self):
        model = AutoModelForCausalLM.from_pretrained(self._files.model, dtype=torch.float32)
        model.generation_config.eos_token_id = None  # As our `ignore_eos` does.
        model.generation_config.pad_token_id = self._tokenizer.pad_token_id
        return model

    _model = cached_property(_load)

    @cached_property
    def _merged(self):
        """The model with the first adapter merged into it, which then costs nothing."""
        return PeftModel.from_pretrained(self._load(), self._files.adapters[0]).merge_and_unload()

    @cached_property
    def _with_adapters(self):
        first, *others = self._files.adapters
        model = PeftModel.from_pretrained(self._load(), first, first.name)
        for folder in others:
            model.load_adapter(folder, folder.name)
        return model.eval()

    @cached_property
    def _soft_prompt_kv(self):
        vectors = torch.from_numpy(np.load(self._files.soft_prompt))
        self._model.base_model(inputs_embeds=vectors[None], cache=(cache := DynamicCache()))
        return cache

    @cached_property
    def _embedder(self) -> SentenceTransformer:
        trunk = modules.Transformer(self._files.model, model_kwargs={"dtype": torch.float32})
        trunk.tokenizer.pad_token = trunk.tokenizer.eos_token
        pooling = modules.Pooling(trunk.auto_model.config.hidden_size, "weightedmean")
        return SentenceTransformer(modules=[trunk, pooling, modules.Normalize()], device="cpu")

    @cached_property
    def _classifier(self):
        return AutoModelForSequenceClassification.from_pretrained(self._files.classifier)

    def _processors(self, options: dict, rows: Rows) -> list:
        found = []
        if "presence_penalty" in options:
            found.append(processors.CountPenalties(options, rows.tokens.shape[1]))
        if schema := options.get("structured_outputs", {}).get("json"):
            if str(schema) not in self._matchers:
                vocabulary = llguidance.hf.from_tokenizer(
                    self._tokenizer, self._model.config.vocab_size
                )
                self._matchers[str(schema)] = processors.compile_schema(schema, vocabulary)
            found.append(processors.FollowGrammar(self._matchers[str(schema)], len(rows.tokens)))
        return found

    def _answers(self, new: torch.Tensor) -> list[Answer]:
        # We leave out a character that the length limit cuts in half.
        texts = (text.removesuffix("\ufffd") for text in self._tokenizer.batch_decode(new))
        return [Answer(text, new.shape[1]) for text in texts]

    @torch.inference_mode()
    def generate(self, load: Load, batch_size: int) -> list[Answer]:
        options = load.options
        prompts = self._tokenizer(load.texts).input_ids
        arguments = processors.generation_arguments(options, self._tokenizer)
        choices = options.get("n", 1)
        mixed = len(set(load.adapters)) > 1
        model = self._with_adapters if mixed else self._merged if load.adapters[0] else self._model

        def run(batch: list[int]) -> list[Answer]:
            own = [prompts[row] for row in batch]
            if window := options.get("attention_window"):
                return self._answers(generate_in_window(model, own, window, options["max_tokens"]))
            rows = Rows(len(own), self._soft_prompt_kv if "soft_prompt" in options else None)
            rows.extend(own)
            if (copies := choices * options.get("num_beams", 1)) > 1:
                rows.fork(model, copies)
            output = rows.generate(
                model,
                **arguments,
                **{"adapter_names": [load.adapters[row] for row in batch]} if mixed else {},
                num_return_sequences=choices,
                logits_processor=self._processors(options, rows),
                output_logits="logprobs" in options,
            )
            answers = self._answers(rows.new)
            if "logprobs" not in options:
                return answers
            # Greedy decoding chose the first of each step's alternatives.
            tops = [step.log_softmax(1).topk(options["logprobs"]).values for step in output.logits]
            chosen = torch.stack(tops, 1)[:, :, 0].tolist()
            return [one._replace(numbers=row) for one, row in zip(answers, chosen, strict=True)]

        return _in_batches(prompts, batch_size, run, choices)

    @torch.inference_mode()
    def chat(self, load: Load, batch_size: int) -> list[Answer]:
        """Run all the chats as one batch, whose KV is kept from turn to turn."""
        template = self._files.chat_template.read_text()
        histories = [[] for _ in range(load.chats)]
        rows = Rows(load.chats)
        answers = []
        for start in range(0, len(load.texts), load.chats):
            for history, text in zip(histories, load.texts[start:], strict=False):
                history.append({"role": "user", "content": text})
            prompts = self._tokenizer.apply_chat_template(histories, chat_template=template)
            rows.rewrite(prompts.input_ids)
            rows.generate(self._model, max_new_tokens=load.options["max_tokens"])
            for history, answer in zip(histories, self._answers(rows.new), strict=True):
                answers.append(answer._replace(text=answer.text.strip()))
                history.append({"role": "assistant", "content": answers[-1].text})
        return answers

    @torch.inference_mode()
    def score(self, load: Load, batch_size: int) -> list[Answer]:
        """Score each text after the end token, in windows that overlap by half."""
        model = self._model
        head = model.get_output_embeddings()
        context = model.config.max_position_embeddings
        answers = []
        for text in self._tokenizer(load.texts, verbose=False).input_ids:
            tokens = torch.tensor([self._tokenizer.eos_token_id, *text])
            logprobs = []
            for end in [*range(context, len(tokens), context // 2), len(tokens)]:
                start = max(end - context, 0)
                window = tokens[start:end]
                states = model.base_model(window[None, :-1], use_cache=False).last_hidden_state[0]
                for row in range(len(logprobs) - start, len(states), _SCORED_ROWS):
                    logits = head(states[row:][:_SCORED_ROWS])
                    targets = window[row + 1 :][:_SCORED_ROWS, None]
                    logprobs += logits.log_softmax(1).gather(1, targets)[:, 0].tolist()
            answers.append(Answer(numbers=logprobs))
        return answers

    def embed(self, load: Load, batch_size: int) -> list[Answer]:
        vectors = self._embedder.encode(load.texts, batch_size=batch_size)
        return [Answer(numbers=vector) for vector in vectors]

    @torch.inference_mode()
    def classify(self, load: Load, batch_size: int) -> list[Answer]:
        prompts = self._tokenizer(load.texts).input_ids

        def run(batch: list[int]) -> list[Answer]:
            own = self._tokenizer.pad(
                {"input_ids": [prompts[n] for n in batch]}, return_tensors="pt"
            )
            # Padding on the right is never attended to, so the faster kernel with no mask will do.
            logits = self._classifier(own.input_ids, use_cache=False).logits
            return [Answer(numbers=row) for row in logits.softmax(1).tolist()]

        return _in_batches(prompts, batch_size, run)

    @torch.inference_mode()
    def label(self, load: Load, batch_size: int) -> list[Answer]:
        """Compute the instructions once, and only the labels' columns of the head."""
        model = self._model
        prompts = self._tokenizer([load.instructions + t + QUESTION for t in load.texts]).input_ids
        shared = prompts[0][: common_length([prompt[:-1] for prompt in prompts])]
        model.base_model(torch.tensor([shared]), cache=(prefix := DynamicCache()))
        labels = [token for (token,) in self._tokenizer([f" {one}" for one in LABELS]).input_ids]
        head = model.get_output_embeddings()
        bias = 0 if head.bias is None else head.bias[labels]

        def run(batch: list[int]) -> list[Answer]:
            rows = Rows(len(batch), prefix)
            rows.extend([prompts[row][len(shared) :] for row in batch])
            logits = rows.read(model)[:, -1] @ head.weight[labels].T + bias
            return [Answer(numbers=row) for row in logits.softmax(1).tolist()]

        return _in_batches(prompts, batch_size, run)

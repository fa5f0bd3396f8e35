"""What each method of the Python interface asks of an engine, and makes of its outputs."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from serve_app.errors import RequestError, naming_item
from serve_app.protocol.calls.types import Completion, ModelCall, ToolCall
from serve_app.protocol.chat.conversation import next_turn
from serve_app.protocol.chat.reply import ReplyReader
from serve_app.protocol.chat.tools import tool_use
from serve_app.protocol.input_processor import InputProcessor, Prompt
from serve_app.protocol.internals import (
    LensOptions,
    LensReader,
    StateReader,
    StatesOptions,
    new_token_reading,
)
from serve_app.protocol.interventions import InterventionChecker, placed
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.options import READING_OPTIONS, Options
from serve_app.protocol.pooling import Classifying, Embedding, EmbeddingOptions, Truncation
from serve_app.protocol.scoring import Scorer
from serve_app.settings.declared import Declared

D = TypeVar("D", bound=Declared)

_READING = (*READING_OPTIONS, "priority")


class _Arguments(Declared):
    noun = "an option"
    of_a_request = True


class Extras(_Arguments):
    """The arguments that add the prompt's scores, logits or states to a generation's results."""

    prompt_logprobs: bool = False
    logits: bool = False
    hidden_states: bool | list[int] = False


class ChatArguments(_Arguments):
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class Work(NamedTuple):
    """Requests that together answer one input, or several inputs that can share them."""

    numbers: list[int]
    """The inputs' positions in `ModelCall.inputs`."""
    requests: list[Request]


class Task(ABC):
    """One method's work for the inputs of a call."""

    def __init__(self, processor: InputProcessor, call: ModelCall) -> None:
        self._processor = processor
        self._call = call
        for name, values in call.own.items():
            if name != "interventions" and (name, call.method) != ("context", "score"):
                raise RequestError(ascii(name[:60])[1:-1], "cannot be given for each input")
            if len(values) != len(call.inputs):
                problem = f"must have one for each of the {len(call.inputs)} inputs"
                raise RequestError(name, f"{problem}, not {len(values)}")
            if call.options.get(name):
                raise RequestError(name, "cannot be given both for all inputs and for each")

    @abstractmethod
    def work(self) -> Iterator[Work]:
        """Check the inputs, and yield the requests that compute their results."""

    @abstractmethod
    def results(self, work: Work, outputs: list[Output]) -> list[Any]:
        """Return the result for each of a work's inputs, from all the outputs of its requests."""

    def _naming(self, number: int) -> AbstractContextManager[None]:
        return naming_item(self._call.indices[number], range(self._call.total))

    def _own_value(self, name: str, number: int, default: Any = None) -> Any:
        return self._call.own[name][number] if name in self._call.own else default


class OneRequestEach(Task):
    """A task in which each input has one request of its own."""

    @abstractmethod
    def request(self, given: Any) -> Request:
        """Check one input, and return the request that computes its result."""

    @abstractmethod
    def result(self, index: int, request: Request, outputs: list[Output]) -> Any:
        """Return the result for the input at `index`, from all the outputs of its request."""

    def work(self) -> Iterator[Work]:
        checker = InterventionChecker(self._processor.info)
        for number, given in enumerate(self._call.inputs):
            with self._naming(number):
                request = self.request(given)
                if changes := checker.changes(self._own_value("interventions", number)):
                    changes = placed(changes, len(request.prompt), request.options.max_tokens)
                    request = replace(request, changes=changes)
            yield Work([number], [request])

    def results(self, work: Work, outputs: list[Output]) -> list[Any]:
        return [self.result(self._call.indices[work.numbers[0]], work.requests[0], outputs)]


class Generating(OneRequestEach):
    """The task of `generate` and `stream`."""

    def __init__(self, processor: InputProcessor, call: ModelCall, lenient: bool) -> None:
        super().__init__(processor, call)
        _refuse_unknown(call.options, Options.model_fields, Extras)
        options = _own(Options, call.options)
        self._make = processor.maker(options, **_how(processor, call, lenient))

    def request(self, given: Any) -> Request:
        return self._make(checked_prompt(given, "prompts"))

    def result(self, index: int, request: Request, outputs: list[Output]) -> Any:
        choices = sorted(outputs, key=lambda output: output.index)
        return [self.piece(index, request, output) for output in choices]

    def piece(self, index: int, request: Request, output: Output) -> Completion:
        """Return what one output adds to its choice."""
        return Completion(
            prompt_index=index,
            index=output.index,
            text=output.text,
            token_ids=output.token_ids,
            finish_reason=output.finish_reason,
            logprobs=None if request.options.logprobs is None else output.scores,
            prompt_logprobs=output.prompt_scores,
            score=output.beam_score,
            logits=output.logits,
            prompt_logits=output.prompt_logits,
            hidden_states=output.new_states,
        )


class Chatting(Generating):
    """The task of `chat` and `stream_chat`, with the defaults of /v1/chat/completions."""

    def __init__(self, processor: InputProcessor, call: ModelCall, lenient: bool) -> None:
        OneRequestEach.__init__(self, processor, call)
        _refuse_unknown(call.options, Options.model_fields, Extras, ChatArguments)
        self._options = _own(Options, call.options)
        if "skip_special_tokens" not in self._options.model_fields_set:
            self._options = self._options.but(skip_special_tokens=True)
        asked = _own(ChatArguments, call.options)
        chat = processor.chat_format(self._options)
        self._use = tool_use(
            asked.tools, asked.tool_choice, chat, parallel=asked.parallel_tool_calls
        )
        self._how = _how(processor, call, lenient) | {
            "invite": asked.add_generation_prompt,
            "carry_on": asked.continue_final_message,
        }
        self._readers: dict[str, list[ReplyReader]] = {}
        """Maps each request's id to a parser for each of its choices."""

    def request(self, given: Any) -> Request:
        turn = next_turn(self._processor, given, self._options, self._use, **self._how)
        self._readers[turn.request.id] = [turn.reader() for _ in range(self._options.n)]
        return turn.request

    def piece(self, index: int, request: Request, output: Output) -> Completion:
        reader = self._readers[request.id][output.index]
        said = reader.read(output.text, output.finish_reason)
        called = reader.calls and output.finish_reason == "stop"
        return replace(
            super().piece(index, request, output),
            text=said.text,
            tool_calls=[ToolCall(*call) for call in said.calls],
            finish_reason="tool_calls" if called else output.finish_reason,
        )


class Scoring(Task):
    """The task of `score`."""

    def __init__(self, processor: InputProcessor, call: ModelCall) -> None:
        super().__init__(processor, call)
        _refuse_unknown(call.options, (*_READING, "context"))
        options = _own(Options, call.options)
        self._scorer = Scorer(processor, options)
        self._context = checked_prompt(call.options.get("context") or "", "context")
        self._scorer.context_tokens(self._context)  # An error in it belongs to no one text.

    def work(self) -> Iterator[Work]:
        for number, text in enumerate(self._call.inputs):
            with self._naming(number):
                self._scorer.add(
                    checked_prompt(text, "text"),
                    checked_prompt(self._own_value("context", number, self._context), "context"),
                    self._own_value("interventions", number),
                )
        yield from map(Work._make, self._scorer.groups())

    def results(self, work: Work, outputs: list[Output]) -> list[Any]:
        by_id = {output.request_id: output for output in outputs}
        return self._scorer.scores(work.requests, by_id, work.numbers)


class Looking(OneRequestEach):
    """The task of `hidden_states` and `lens`."""

    def __init__(self, processor: InputProcessor, call: ModelCall) -> None:
        super().__init__(processor, call)
        given = call.options
        is_lens = call.method == "lens"
        _refuse_unknown(given, _READING, LensOptions if is_lens else StatesOptions)
        options = _own(Options, given)
        self._reader: StateReader | LensReader
        if is_lens:
            self._reader = LensReader(processor, _own(LensOptions, given), options)
        else:
            self._reader = StateReader(processor, _own(StatesOptions, given), options)

    def request(self, given: Any) -> Request:
        return self._reader.request(checked_prompt(given, "prompts"))

    def result(self, index: int, request: Request, outputs: list[Output]) -> Any:
        return self._reader.result(request, outputs[0])


class Pooling(OneRequestEach):
    """The task of `embed` and `classify`."""

    def __init__(self, processor: InputProcessor, call: ModelCall, lenient: bool) -> None:
        super().__init__(processor, call)
        given = call.options
        embeds = call.method == "embed"
        _refuse_unknown(given, _READING, Truncation, *([EmbeddingOptions] if embeds else []))
        options = Options.of({name: given.get(name) for name in _READING})
        truncation = _own(Truncation, given)
        truncation = truncation.but(truncate=truncation.truncate or lenient)
        self._head: Embedding | Classifying
        if embeds:
            self._head = Embedding(processor, _own(EmbeddingOptions, given), options, truncation)
        else:
            self._head = Classifying(processor, options, truncation)

    def request(self, given: Any) -> Request:
        return self._head.request(checked_prompt(given, "inputs"))

    def result(self, index: int, request: Request, outputs: list[Output]) -> Any:
        return self._head.result(outputs[0])


def task_for(processor: InputProcessor, call: ModelCall, lenient: bool) -> Task:
    """Check a call's options, and return its method's task. `lenient` is the server's setting."""
    match call.method:
        case "generate":
            return Generating(processor, call, lenient)
        case "chat":
            return Chatting(processor, call, lenient)
        case "score":
            return Scoring(processor, call)
        case "embed" | "classify":
            return Pooling(processor, call, lenient)
        case "hidden_states" | "lens":
            return Looking(processor, call)


def checked_prompt(given: Any, field: str) -> Prompt:
    if not isinstance(given, str | list | tuple):
        raise RequestError(field, f"must be text or token ids, not {type(given).__name__}")
    return given


def _how(processor: InputProcessor, call: ModelCall, lenient: bool) -> dict[str, Any]:
    """Return the arguments of `InputProcessor.maker` for a call that generates."""
    extras = _own(Extras, call.options)
    return {
        "stream": call.stream,
        "score_from": 1 if extras.prompt_logprobs else None,
        "return_logits": extras.logits,
        "reading": new_token_reading(extras.hidden_states, processor.info.config),
        "cut": lenient,
    }


def _refuse_unknown(
    given: Mapping[str, Any], names: Collection[str], *groups: type[Declared]
) -> None:
    Options.refuse_unknown(given, [*names, *(name for g in groups for name in g.model_fields)])


def _own(group: type[D], given: Mapping[str, Any]) -> D:
    """Return an instance of `group`, built from those of the options that are its fields."""
    fields = group.model_fields
    return group.of({name: value for name, value in given.items() if name in fields})

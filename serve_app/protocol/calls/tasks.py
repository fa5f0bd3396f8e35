"""What each method of the Python interface asks of an engine, and makes of its outputs."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from serve_app.errors import RequestError
from serve_app.protocol.calls.types import Completion, ModelCall, ToolCall
from serve_app.protocol.chat.conversation import next_turn
from serve_app.protocol.chat.reply import ReplyReader
from serve_app.protocol.chat.tools import tool_use
from serve_app.protocol.input_processor import InputProcessor, Prompt
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.options import READING_OPTIONS, Options
from serve_app.protocol.pooling import Classifying, Embedding, EmbeddingOptions, Truncation
from serve_app.protocol.scoring import scoring_requests, total_score
from serve_app.settings.declared import Declared

D = TypeVar("D", bound=Declared)

_READING = (*READING_OPTIONS, "priority")


class _Arguments(Declared):
    noun = "an option"
    of_a_request = True


class Extras(_Arguments):
    """The arguments that add the prompt's scores or the raw logits to a generation's results."""

    prompt_logprobs: bool = False
    logits: bool = False


class ChatArguments(_Arguments):
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class Task(ABC):
    """One method's work for each input of a call."""

    @abstractmethod
    def requests(self, given: Any) -> list[Request]:
        """Check one input, and return the requests that compute its result."""

    @abstractmethod
    def result(self, index: int, requests: list[Request], outputs: list[Output]) -> Any:
        """Return the result for the input at `index`, from all the outputs of its requests."""


class Generating(Task):
    """The task of `generate` and `stream`."""

    def __init__(self, processor: InputProcessor, call: ModelCall, lenient: bool) -> None:
        _refuse_unknown(call.options, Options.model_fields, Extras)
        options = _own(Options, call.options)
        self._make = processor.maker(options, **_how(call, lenient))

    def requests(self, given: Any) -> list[Request]:
        return [self._make(checked_prompt(given, "prompts"))]

    def result(self, index: int, requests: list[Request], outputs: list[Output]) -> Any:
        choices = sorted(outputs, key=lambda output: output.index)
        return [self.piece(index, requests[0], output) for output in choices]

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
        )


class Chatting(Generating):
    """The task of `chat` and `stream_chat`, with the defaults of /v1/chat/completions."""

    def __init__(self, processor: InputProcessor, call: ModelCall, lenient: bool) -> None:
        _refuse_unknown(call.options, Options.model_fields, Extras, ChatArguments)
        self._processor = processor
        self._options = _own(Options, call.options)
        if "skip_special_tokens" not in self._options.model_fields_set:
            self._options = self._options.but(skip_special_tokens=True)
        asked = _own(ChatArguments, call.options)
        chat = processor.chat_format(self._options)
        self._use = tool_use(
            asked.tools, asked.tool_choice, chat, parallel=asked.parallel_tool_calls
        )
        self._how = _how(call, lenient) | {
            "invite": asked.add_generation_prompt,
            "carry_on": asked.continue_final_message,
        }
        self._readers: dict[str, list[ReplyReader]] = {}
        """Maps each request's id to a parser for each of its choices."""

    def requests(self, given: Any) -> list[Request]:
        turn = next_turn(self._processor, given, self._options, self._use, **self._how)
        self._readers[turn.request.id] = [turn.reader() for _ in range(self._options.n)]
        return [turn.request]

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
        _refuse_unknown(call.options, (*_READING, "context"))
        self._processor = processor
        self._options = _own(Options, call.options)
        context = checked_prompt(call.options.get("context") or "", "context")
        # The context is tokenised once for all texts. No window reaches further back than this.
        self._context = processor.last_tokens(context, processor.room(self._options), "context")

    def requests(self, given: Any) -> list[Request]:
        text = checked_prompt(given, "text")
        return scoring_requests(self._processor, text, self._context, self._options)

    def result(self, index: int, requests: list[Request], outputs: list[Output]) -> Any:
        return total_score(self._processor, requests, {one.request_id: one for one in outputs})


class Pooling(Task):
    """The task of `embed` and `classify`."""

    def __init__(self, processor: InputProcessor, call: ModelCall, lenient: bool) -> None:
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

    def requests(self, given: Any) -> list[Request]:
        return [self._head.request(checked_prompt(given, "inputs"))]

    def result(self, index: int, requests: list[Request], outputs: list[Output]) -> Any:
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


def checked_prompt(given: Any, field: str) -> Prompt:
    if not isinstance(given, str | list | tuple):
        raise RequestError(field, f"must be text or token ids, not {type(given).__name__}")
    return given


def _how(call: ModelCall, lenient: bool) -> dict[str, Any]:
    """Return the arguments of `InputProcessor.maker` for a call that generates."""
    extras = _own(Extras, call.options)
    return {
        "stream": call.stream,
        "score_from": 1 if extras.prompt_logprobs else None,
        "return_logits": extras.logits,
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

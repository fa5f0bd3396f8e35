"""Turns a call of the Python interface into requests, and their outputs into answers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from serve_app.errors import GenerationError, RequestError, naming_item
from serve_app.protocol.calls.tasks import Generating, task_for
from serve_app.protocol.calls.types import Answer, ModelCall
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import Output, Request


class Plan:
    """One `ModelCall` beside an engine. Run all its `requests()`, and `read` their outputs."""

    def __init__(self, processor: InputProcessor, call: ModelCall, lenient: bool = False) -> None:
        self._call = call
        self._task = task_for(processor, call, lenient)
        self._index_of: dict[str, int] = {}
        """Maps each request's id to the index of its input."""
        self._requests: dict[int, list[Request]] = {}
        self._outputs: dict[int, list[Output]] = defaultdict(list)

    def requests(self) -> Iterator[Request]:
        """Check each input and yield its requests, lazily, so that a server can stop at a limit."""
        for index, given in zip(self._call.indices, self._call.inputs, strict=True):
            with naming_item(index, range(self._call.total)):
                self._requests[index] = self._task.requests(given)
            for request in self._requests[index]:
                self._index_of[request.id] = index
                yield request

    def read(self, outputs: Iterable[Output]) -> list[Answer]:
        """Return the answers that these outputs complete, or raise if one reports an error."""
        answers = []
        for output in outputs:
            index = self._index_of[output.request_id]
            if output.error_field:
                raise RequestError(output.error_field, f"{output.error} (at index {index})")
            if output.error:
                raise GenerationError(f"prompt {index}: {output.error}")
            requests = self._requests[index]
            if self._call.stream:
                assert isinstance(self._task, Generating)
                answers.append(Answer(index, self._task.piece(index, requests[0], output)))
                continue
            self._outputs[index].append(output)
            if len(self._outputs[index]) == len(requests) * requests[0].options.n:
                whole = self._task.result(index, requests, self._outputs.pop(index))
                answers.append(Answer(index, whole))
        return answers

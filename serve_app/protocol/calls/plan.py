"""Turns a call of the Python interface into requests, and their outputs into answers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from serve_app.errors import GenerationError, RequestError
from serve_app.protocol.calls.tasks import Generating, Work, task_for
from serve_app.protocol.calls.types import Answer, ModelCall
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import Output, Request


class Plan:
    """One `ModelCall` beside an engine. Run all its `requests()`, and `read` their outputs."""

    def __init__(self, processor: InputProcessor, call: ModelCall, lenient: bool = False) -> None:
        self._call = call
        self._task = task_for(processor, call, lenient)
        self._work: dict[str, Work] = {}
        """Maps each request's id to the work that it is part of."""
        self._outputs: dict[int, list[Output]] = defaultdict(list)
        """The outputs so far of each unfinished work, by the position of its first input."""

    def requests(self) -> Iterator[Request]:
        """Check each input and yield its requests, lazily, so that a server can stop at a limit."""
        for work in self._task.work():
            for request in work.requests:
                self._work[request.id] = work
                yield request

    def read(self, outputs: Iterable[Output]) -> list[Answer]:
        """Return the answers that these outputs complete, or raise if one reports an error."""
        answers = []
        indices = self._call.indices
        for output in outputs:
            numbers, requests = work = self._work[output.request_id]
            index = indices[numbers[0]]
            if output.error_field:
                raise RequestError(output.error_field, f"{output.error} (at index {index})")
            if output.error:
                raise GenerationError(f"prompt {index}: {output.error}")
            if self._call.stream:
                assert isinstance(self._task, Generating)
                answers.append(Answer(index, self._task.piece(index, requests[0], output)))
                continue
            self._outputs[numbers[0]].append(output)
            if len(self._outputs[numbers[0]]) == len(requests) * requests[0].options.n:
                results = self._task.results(work, self._outputs.pop(numbers[0]))
                answers += map(Answer, (indices[number] for number in numbers), results)
        return answers

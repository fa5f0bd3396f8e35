"""What happens around every route. None of it knows a path: each call has its dialect."""

from starlette.types import ASGIApp, Receive, Scope, Send


class HttpMiddleware:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self.around if scope["type"] == "http" else self.app)(scope, receive, send)

    async def around(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError

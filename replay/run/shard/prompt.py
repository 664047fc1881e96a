"""A turn of a compact trace, which holds only what it adds to an earlier one until its whole prompt is wanted."""

from replay.trace.rows import Request, whole


class Prompt:
    """Once whole, it lets go of its base. So a prompt lives only as long as a turn that is still to come needs it."""

    __slots__ = ("_base", "_request")

    def __init__(self, request: Request, base: "Prompt | None") -> None:
        self._request, self._base = request, base

    def whole(self) -> Request:
        chain = [self]
        while base := chain[-1]._base:
            chain.append(base)
        request = chain.pop()._request
        while chain:
            prompt = chain.pop()
            request = whole(prompt._request, request)
            prompt._request, prompt._base = request, None
        return request

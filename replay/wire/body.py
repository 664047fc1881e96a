from replay.wire import APIS, BodyOptions, api_of, build_body
from replay.wire.request import Request

__all__ = ["BodyOptions", "build_body"]
PATHS = {name: api.path for name, api in APIS.items()}


def endpoint_of(request: Request, options: BodyOptions) -> str:
    return api_of(request, options).name

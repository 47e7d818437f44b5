"""What a client is told about a failure, and what only the log is."""

import logging
import re

from asynctriton import ErrorCode, TritonError

logger = logging.getLogger("asynctriton.web")

_STATUSES = {
    ErrorCode.INVALID_ARGUMENT: 400,
    ErrorCode.NOT_FOUND: 404,
    ErrorCode.ALREADY_EXISTS: 409,
    ErrorCode.UNSUPPORTED: 501,
    ErrorCode.UNAVAILABLE: 503,
    ErrorCode.CANCELLED: 503,
}
_LONGEST_MESSAGE = 1000
_TRACEBACK = re.compile(r'\n|Traceback \(most recent|File "')
_PATH = re.compile(
    r"""
      (?<=['"]) [~.]*/ [^'"]+                       # quoted, so it may hold spaces
    | (?<![\w/<]) [~.]*/ [^\s'",:;)]+ (?:(?:\ [^\s'",:;)/]+){1,3} /[^\s'",:;)]+)*
    | [\w.-]+ (?:/[\w.-]+)+ \.[A-Za-z]\w*           # relative, with an extension
    """,
    re.VERBOSE,
)
_OS_ERROR_FILE = re.compile(r"(\[Errno \d+\] [^:]*): .*")


class HttpError(Exception):
    """A failure whose message is fit for the client. `field` names the culprit in the request."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        field: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
        self.field = field
        self.headers = headers or ({"retry-after": "1"} if status == 503 else {})


def for_client(error: Exception) -> HttpError:
    """The answer to any exception. It logs whatever the answer leaves out."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, TritonError):
        status = _STATUSES.get(error.code, 500)
    elif isinstance(error, TimeoutError):
        status = 504
    else:
        logger.error("a request failed", exc_info=error)
        return HttpError(500, "the server failed; its log has the details")
    whole = str(error)
    message = without_paths(whole)
    if status == 500:
        logger.error("a request failed", exc_info=error)
    elif message != whole:
        logger.warning("a request was refused: %s", whole)
    return HttpError(status, message.strip() or type(error).__name__)


def without_paths(message: str) -> str:
    """The first line of a model's or Triton's message, less what describes this machine."""
    line = _TRACEBACK.split(message[:_LONGEST_MESSAGE], maxsplit=1)[0]
    return _PATH.sub("<path>", _OS_ERROR_FILE.sub(r"\1: <path>", line))

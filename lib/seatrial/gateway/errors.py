"""The gateway's own errors, which it answers in OpenAI's form."""

from typing import Any

RETRY_AFTER_S = 10


class HttpError(Exception):
    def __init__(self, status: int, code: str, message: str, **headers: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}

    def as_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


def try_again(code: str, message: str, after_s: int = RETRY_AFTER_S) -> HttpError:
    return HttpError(503, code, message, Retry_After=str(after_s))


def lane_is_down(name: str) -> HttpError:
    return try_again("lane_unavailable", f"Lane {name!r} is not answering. `seatrial status` on its box says why.")

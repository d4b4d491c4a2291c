"""The page on which a person compares clips. Only this machine can reach it, and only by its link."""

import json
import secrets
import socket
import threading
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from werkzeug import Request, Response, exceptions
from werkzeug.routing import Map, Rule
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.utils import send_from_directory

from engine.errors import ConfigError, TreadleError
from middleware.reward_models.preferences.labels import Labels
from middleware.reward_models.preferences.teachers import ANSWERS

_HOST = "127.0.0.1"
_FILES = Path(__file__).with_name("page")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_ROUTES = Map(
    [
        Rule("/<token>/", endpoint="_file", defaults={"name": "index.html"}, methods=["GET"]),
        Rule("/<token>/<any('page.js', 'page.css'):name>", endpoint="_file", methods=["GET"]),
        Rule("/<token>/state", endpoint="_state", methods=["GET"]),
        Rule("/<token>/latest.webp", endpoint="_latest", methods=["GET"]),
        Rule("/<token>/pairs/<int:number>/<any(left, right):side>.webp", endpoint="_clip", methods=["GET"]),
        Rule(f"/<token>/pairs/<int:number>/<any({', '.join(ANSWERS)}):answer>", endpoint="_answer", methods=["POST"]),
        Rule("/<token>/pairs/<int:number>/undo", endpoint="_undo", methods=["POST"]),
    ]
)


@dataclass
class Progress:
    """What the training thread tells the page."""

    run: str
    budget: int
    env_steps: int
    env_step: int = 0
    needed: int = 0  # labels, before training goes on
    filmed_at: int | None = None  # the step of the latest behaviour's clip


class _QuietHandler(WSGIRequestHandler):
    def log(self, *arguments: Any) -> None:
        """Each request would be a line through the progress bar."""


class LabellingPage:
    """It is served from threads of its own, until `close`."""

    def __init__(self, labels: Labels, progress: Progress, accuracy: Callable[[], float | None], port: int) -> None:
        self.latest_clip, self._accuracy = b"", accuracy
        self._labels, self._progress, self._token = labels, progress, secrets.token_urlsafe(16)
        try:
            listener = socket.create_server((_HOST, port))  # Werkzeug would exit the program if it failed
        except OSError as error:
            raise ConfigError(
                f"The browser teacher cannot listen on port {port} ({error.strerror}). "
                "Set its kwargs.port to another, or to 0 for any."
            ) from None
        with listener:
            port = listener.getsockname()[1]
            self._server = make_server(_HOST, port, self, True, request_handler=_QuietHandler, fd=listener.fileno())
        self.link = f"http://{_HOST}:{port}/{self._token}/"
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()

    def __call__(self, environ: Any, start_response: Any) -> Iterable[bytes]:
        request = Request(environ)
        try:
            if not secrets.compare_digest(request.path.split("/")[1].encode(), self._token.encode()):
                raise exceptions.Forbidden("Open the link that the run printed. A resumed run prints a new one.")
            endpoint, arguments = _ROUTES.bind_to_environ(environ).match()
            response = getattr(self, endpoint)(request, **{k: v for k, v in arguments.items() if k != "token"})
        except exceptions.HTTPException as error:
            response = error.get_response(environ)
        except TreadleError as error:
            response = Response(str(error), 507, mimetype="text/plain")
        response.headers.update(_HEADERS)
        return response(environ, start_response)

    def _file(self, request: Request, name: str) -> Response:
        return send_from_directory(_FILES, name, request.environ)

    def _clip(self, request: Request, number: int, side: str) -> Response:
        path = self._labels.clip_path(number, side)
        return send_from_directory(path.parent, path.name, request.environ, mimetype="image/webp")

    def _latest(self, request: Request) -> Response:
        return Response(self.latest_clip, mimetype="image/webp")

    def _state(self, request: Request, status: int = 200) -> Response:
        waiting, answers = self._labels.unanswered(), self._labels.answers
        state = {"pair": min(waiting, default=None), "last": self._labels.last_answered, "accuracy": self._accuracy()}
        state |= {"labels": len(answers), "is_waiting": len(answers) < self._progress.needed, **asdict(self._progress)}
        return Response(json.dumps(state), status, mimetype="application/json")

    def _answer(self, request: Request, number: int, answer: str) -> Response:
        return self._state(request, 200 if self._labels.answer(number, answer) else 409)

    def _undo(self, request: Request, number: int) -> Response:
        return self._state(request, 200 if self._labels.undo(number) else 409)

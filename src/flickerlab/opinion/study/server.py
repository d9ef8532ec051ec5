"""HTTP server for a study's page, videos and votes."""

import ipaddress
import logging
import os
import socket
from collections.abc import Callable
from contextlib import closing
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, StringConstraints, ValidationError

from flickerlab.errors import FlickerlabError, UsageError
from flickerlab.opinion.study.design import VALID_CHOICES
from flickerlab.opinion.study.store import Study
from flickerlab.report.formatting import to_printable

try:
    from flask import Flask, Response, abort, request, send_file
    from waitress.server import create_server
except ModuleNotFoundError as error:
    raise UsageError(
        "Serving a study requires Flask and Waitress: install flickerlab with its [study] extra."
    ) from error

_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src blob:; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_MAX_REQUEST_BODY_BYTES = 4096


class _RegistrationRequest(BaseModel, strict=True):
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]


class _VoteRequest(BaseModel, strict=True):
    choice: int
    scale: float = Field(gt=0, le=1)
    drawn: float = Field(ge=0, le=1)


def serve_study(
    folder: str | os.PathLike[str], host: str = "127.0.0.1", port: int = 8765, ready: Callable[[str], None] = print
) -> None:
    """Serve the rating page and record votes until interrupted.

    Args:
        folder: The study directory.
        host: Address to bind. "0.0.0.0" exposes the study to the network, without authentication or encryption.
        port: TCP port. 0 selects a free port.
        ready: Callback that receives the page's URL once the socket is listening.

    Raises:
        UsageError: `host` is empty, the socket cannot be bound, or the [study] extra is not installed.
        InputError: `folder` contains no readable study, or a video is missing.

    Example::

        flickerlab.serve_study("study", port=8765)  # Blocks until Ctrl+C.
    """
    study = Study(folder)
    for video_index in range(len(study.design.videos)):
        study.get_video_path(video_index)
    if not host.strip():
        raise UsageError(
            f"`host=` must not be empty, got {host!r}. Use 127.0.0.1 for loopback only, or 0.0.0.0 for all interfaces."
        )
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise UsageError(
            f"Cannot listen on {host}, port {port}: {str(error).rstrip('.')}. Pass a different `port=` or `host=`."
        ) from error
    address, port = listener.getsockname()[:2]
    is_wildcard = ipaddress.ip_address(address).is_unspecified
    app = make_app(study, {host.lower(), address}, any_address=is_wildcard)
    with (
        listener,
        closing(create_server(app, sockets=[listener], max_request_body_size=_MAX_REQUEST_BODY_BYTES)) as server,
    ):
        url_host = "localhost" if is_wildcard else f"[{address}]" if ":" in address else address
        ready(f"http://{url_host}:{port}/")
        server.run()


def make_app(study: Study, hosts: set[str], any_address: bool = False) -> Flask:
    app, design = Flask(__name__, static_folder="page", static_url_path="/page"), study.design

    @app.before_request
    def reject_cross_site_requests() -> None:
        # DNS rebinding defence: another site can resolve its name to this machine, but cannot forge the Host header.
        if not _is_allowed_host(request.host, hosts | {"localhost"}, any_address):
            abort(403, "Open the study at the address that the command printed, or at this machine's IP address.")
        expected_origin = f"http://{request.host}"
        if request.method == "POST" and (
            request.headers.get("Origin", expected_origin) != expected_origin or not request.is_json
        ):
            abort(403, "POST requests must be same-origin and have a JSON body.")

    @app.after_request
    def set_security_headers(response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        for identifying_header in ("Last-Modified", "Content-Disposition"):
            response.headers.remove(identifying_header)
        return response

    @app.errorhandler(ValidationError)
    def handle_validation_error(error: ValidationError) -> tuple[dict[str, str], int]:
        return {"error": error.errors()[0]["msg"]}, 400

    @app.errorhandler(FlickerlabError)
    def handle_storage_error(error: FlickerlabError) -> tuple[dict[str, str], int]:
        logging.getLogger(__name__).error("%s", to_printable(str(error)))
        return {"error": "The study's database or videos are unavailable."}, 503

    def get_rater_state(rater: str) -> dict[str, Any]:
        """Return the client-visible state of `rater`. No field depends on the method, which keeps the study blind."""
        if (trial := study.get_next_trial(rater)) is None:
            return {"rater": rater, "done": len(design.videos), "trial": None}
        scene = design.scenes[design.videos[trial.video].clip]
        trial_layout = {
            "width": scene.width,
            "height": scene.height,
            "frames": scene.frames_shown,
            "swapped": trial.swapped,
        }
        return {"rater": rater, "done": trial.position, "trial": trial_layout}

    @app.get("/")
    def get_page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/study")
    def describe_study() -> dict[str, Any]:
        return {"mode": design.mode, "question": design.question, "total": len(design.videos)}

    @app.post("/raters")
    def register_rater() -> dict[str, Any]:
        return get_rater_state(study.register_rater(_RegistrationRequest.model_validate_json(request.get_data()).name))

    @app.get("/raters/<rater>/<int(max=1000000):position>")
    def get_video(rater: str, position: int) -> Response:
        if (trial := study.get_next_trial(rater)) is None or trial.position != position:
            abort(404)
        return send_file(study.get_video_path(trial.video), "video/mp4", etag=False)

    @app.post("/raters/<rater>/<int(max=1000000):position>")
    def record_vote(rater: str, position: int) -> dict[str, Any]:
        vote_request = _VoteRequest.model_validate_json(request.get_data())
        if vote_request.choice not in VALID_CHOICES[design.mode]:
            abort(400)
        if not study.record_vote(rater, position, vote_request.choice, vote_request.scale, vote_request.drawn):
            abort(409)
        return get_rater_state(rater)

    return app


def _is_allowed_host(header: str, hosts: set[str], any_address: bool) -> bool:
    try:
        name = urlsplit(f"//{header}").hostname or ""
        return name in hosts or (any_address and bool(ipaddress.ip_address(name)))
    except ValueError:
        return False

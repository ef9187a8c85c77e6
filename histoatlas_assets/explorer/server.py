"""The ASGI application. It accepts only GET requests to a loopback host name, and loads no external resource."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from histoatlas_assets.errors import InputError
from histoatlas_assets.explorer import slides, views
from histoatlas_assets.explorer.pages import RUN_COMMAND, get_results, render_empty_page
from histoatlas_assets.explorer.staleness_monitor import StalenessMonitor
from histoatlas_assets.queries.associations import load_tests
from histoatlas_assets.queries.snapshot import ResultsSnapshot
from histoatlas_assets.reporting import formatting
from histoatlas_assets.reporting.chart_data import AxisOptions, build_axis
from histoatlas_assets.study.study import Study

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _add_security_headers(app: ASGIApp) -> ASGIApp:
    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await app(scope, receive, send_with_headers)

    return handle_request


async def _get_state(request: Request) -> Response:
    version = get_results(request).version
    return JSONResponse({"version": version, "notice": request.app.state.staleness_monitor.poll_notice(version)})


@asynccontextmanager
async def _run_lifespan(app: Starlette) -> AsyncIterator[None]:
    with closing(app.state.staleness_monitor):
        yield


def _handle_not_found(request: Request, error: Exception) -> Response:
    return render_empty_page(request, "", "There is no such page", "Choose a view from the bar above.", status=404)


def _handle_input_error(request: Request, error: Exception) -> Response:
    return render_empty_page(request, "", "A file cannot be read", str(error), RUN_COMMAND, status=500)


def warm_caches(app: Starlette) -> None:
    """Load the test tables and the slow imports while the user opens a browser."""
    results = app.state.results
    build_axis(AxisOptions())  # imports matplotlib's tick locator
    with suppress(InputError):  # the page that needs a damaged file reports it
        for analysis in formatting.ANALYSIS_LABELS:
            load_tests(results, analysis)
        if results.slide_keys:
            slides.load_submodule("views")
            slides.load_submodule("tiles").load_resampling_kernel()


def create_app(study: Study) -> Starlette:
    app = Starlette(
        routes=[
            *views.ROUTES,
            *slides.ROUTES,
            Route("/state", _get_state),
            Mount("/static", StaticFiles(directory=Path(__file__).parent / "static")),
        ],
        middleware=[
            Middleware(_add_security_headers),
            # This prevents DNS rebinding: another site can resolve its name to loopback, but cannot change Host.
            Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"]),
        ],
        exception_handlers={404: _handle_not_found, InputError: _handle_input_error},
        lifespan=_run_lifespan,
    )
    app.state.study, app.state.results = study, ResultsSnapshot(study)
    app.state.staleness_monitor = StalenessMonitor(study.root, study.dry_run)
    return app

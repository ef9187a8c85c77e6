"""The slide routes. Their modules are imported lazily: the image libraries are slow to import, and often unused."""

from importlib import import_module
from importlib.metadata import distribution
from typing import Any

from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

_LEAFLET_DIRECTORY = distribution("XStatic-Leaflet").locate_file("xstatic/pkg/leaflet/data")


def load_submodule(module: str) -> Any:
    # All threads import the same module first, so that none of them sees a partially initialized library.
    import_module(f"{__name__}.tiles")
    return import_module(f"{__name__}.{module}")


ROUTES: list[BaseRoute] = [
    Route("/slides", lambda request: load_submodule("views").render_slide_list(request)),
    Route("/slide/{key}", lambda request: load_submodule("views").render_slide_page(request)),
    Route("/api/slides/{key}/thumbnail.jpg", lambda request: load_submodule("tiles").serve_thumbnail(request)),
    Route(
        "/api/slides/{key}/{layer}/{zoom}/{column:int}/{row:int}",
        lambda request: load_submodule("tiles").serve_tile(request),
    ),
    Mount("/vendor/leaflet", StaticFiles(directory=str(_LEAFLET_DIRECTORY))),
]

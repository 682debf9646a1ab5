"""The one-line door for FastAPI, Starlette and Flask."""

import threading
from importlib import import_module
from typing import Any, TypeVar

from tellwhy._runtime.state import RUNTIME
from tellwhy._work.asgi import Middleware
from tellwhy._work.configure import configure
from tellwhy._work.wsgi import WSGIMiddleware

App = TypeVar("App")

_configuring = threading.Lock()


def instrument(app: App, **options: Any) -> App:
    """Put our middleware around a FastAPI, Starlette or Flask app's own, in any order with them.

    It takes the options of `Middleware`, and returns the app. If nobody has called `configure` by
    the time that the app starts to serve, it does that with the app's name.
    """
    if hasattr(app, "build_middleware_stack"):
        _instrument_starlette(app, options)
    elif hasattr(app, "wsgi_app"):
        _instrument_flask(app, options)
    else:
        raise TypeError(
            f"instrument takes a FastAPI, Starlette or Flask app, not a {type(app).__name__}. Wrap "
            "another ASGI app in tellwhy.Middleware, and a WSGI app in tellwhy.WSGIMiddleware. "
            'For Django, add "tellwhy.DjangoMiddleware" to MIDDLEWARE.'
        )
    return app


def _instrument_starlette(app: Any, options: dict[str, Any]) -> None:
    # Raises now for an unknown option, and not at the first request.
    Middleware(None, **options)
    ours = import_module("starlette.middleware").Middleware(Middleware, **options)
    build = app.build_middleware_stack

    def build_with_ours_outermost() -> Any:
        _configure_unless_done(getattr(app, "title", "starlette"))
        app.user_middleware[:] = [ours, *(one for one in app.user_middleware if one is not ours)]
        return build()

    app.build_middleware_stack = build_with_ours_outermost
    # An app that has served already builds its stack again.
    app.middleware_stack = None


def _instrument_flask(app: Any, options: dict[str, Any]) -> None:
    middleware = WSGIMiddleware(app, **options)
    middleware.app, is_serving = app.wsgi_app, False

    def wsgi_app(environ: dict[str, Any], start_response: Any) -> Any:
        nonlocal is_serving
        if not is_serving:
            _configure_unless_done(app.name)
            is_serving = True
        return middleware(environ, start_response)

    app.wsgi_app = wsgi_app


def _configure_unless_done(name: str) -> None:
    """As late as this, so that the app can still set up a tracer provider of its own."""
    with _configuring:
        if RUNTIME.configuration is None:
            configure(name.strip() or "app")

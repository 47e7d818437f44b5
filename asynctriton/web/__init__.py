"""HTTP: a server inside your own Starlette or FastAPI app, and an app for existing clients."""

from asynctriton.extras import needs_extra

with needs_extra("web"):
    from .app import App
    from .integration import EventStream, attach
    from .listener import serve
    from .settings import Settings

__all__ = ["App", "EventStream", "Settings", "attach", "serve"]

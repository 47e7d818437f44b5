import functools
import logging


@functools.cache
def get_logger(name: str) -> logging.Logger:
    """A logger for our own threads, which a handler or a filter that raises must not end."""
    logger = logging.getLogger(name)
    pass_on = logger.handle

    def handle(record: logging.LogRecord) -> None:
        try:
            pass_on(record)
        except Exception:
            logging.NullHandler().handleError(record)

    logger.handle = handle  # type: ignore[method-assign]
    return logger

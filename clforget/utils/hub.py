"""Whether the Hugging Face hub answers. Its libraries would retry for minutes, file after file."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import constants, get_session

SECONDS_TO_ANSWER = 5
SECONDS_REMEMBERED = 60


@contextmanager
def reaching() -> Iterator[str]:
    """A block that reads from the cache alone if the hub cannot be reached. It yields why, and the remedy."""
    if constants.HF_HUB_OFFLINE:
        yield "HF_HUB_OFFLINE is set. Unset it"
        return
    if _answers(constants.ENDPOINT, time.monotonic() // SECONDS_REMEMBERED):
        yield ""
        return
    switches: list[Any] = [constants, *filter(None, [sys.modules.get("datasets.config")])]
    before = [module.HF_HUB_OFFLINE for module in switches]
    for module in switches:
        module.HF_HUB_OFFLINE = True
    try:
        host = urlsplit(constants.ENDPOINT).hostname
        yield f"the hub at {host} cannot be reached. Check the network, any proxy and HF_ENDPOINT"
    finally:
        for module, value in zip(switches, before, strict=True):
            module.HF_HUB_OFFLINE = value


@lru_cache(1)
def _answers(endpoint: str, minute: float) -> bool:
    """From a thread, since no timeout covers looking a name up."""
    answered = threading.Event()

    def ask() -> None:
        with suppress(Exception):  # each release has another HTTP client, with its own errors
            get_session().head(endpoint, timeout=SECONDS_TO_ANSWER)
            answered.set()

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(SECONDS_TO_ANSWER)
    return answered.is_set()

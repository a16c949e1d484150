"""Getting a model's files from a folder or the hub, with none of its own code unless the user allows it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from pickle import UnpicklingError
from types import MappingProxyType
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from clforget.errors import UserError, first_line
from clforget.models.loading.peft_class import adapted_config
from clforget.models.loading.saved_model import READER_FILES, Location, adapter_at, location_for
from clforget.utils import hub
from clforget.utils.rng import RngStream

_trusted = ContextVar("trusted", default=False)
_recorded: ContextVar[Mapping[str, Path]] = ContextVar("recorded", default=MappingProxyType({}))


@contextmanager
def trusting(remote_code: bool) -> Iterator[None]:
    token = _trusted.set(remote_code)
    try:
        yield
    finally:
        _trusted.reset(token)


@contextmanager
def recorded(model_id: str, folder: Path | None) -> Iterator[None]:
    """A block in which the model's configuration, tokenizer and processor are read from a run's copy of them."""
    token = _recorded.set({model_id: folder} if folder else {})
    try:
        yield
    finally:
        _recorded.reset(token)


def from_pretrained(auto_class: Any, model_id: str, revision: str | None = None, **options: Any) -> Any:
    """What a PEFT adapter has no file for comes from its base model."""
    location = _located(auto_class.__name__, model_id, revision)
    # Left unsaid, transformers would ask on the terminal whether to run a model's code.
    with without_hub_kernels() if "use_kernels" in options else nullcontext():
        loaded = auto_class.from_pretrained(
            location.id, revision=location.revision, trust_remote_code=_trusted.get(), **options
        )
    if auto_class is transformers.AutoConfig and (adapter := adapter_at(model_id, revision)):
        return adapted_config(adapter, loaded)
    return loaded


def generation_config(model_id: str, revision: str | None) -> Any:
    """None if the model came without one."""
    location = _located("GenerationConfig", model_id, revision)
    if location.file(*READER_FILES["GenerationConfig"]) is None:
        return None
    return transformers.GenerationConfig.from_pretrained(location.id, revision=location.revision)


def _located(reader: str, model_id: str, revision: str | None) -> Location:
    if (copy := _recorded.get().get(model_id)) and (copy / reader).is_dir():
        return Location(str(copy / reader))
    return location_for(reader, model_id, revision) if reader in READER_FILES else Location(model_id, revision)


def from_weights(auto_class: Any, weights: Mapping[str, torch.Tensor], config: Any, **options: Any) -> Any:
    """`from_pretrained` for weights that are in memory. The auto classes take none, so one only picks the class."""
    with without_hub_kernels():
        with torch.device("meta"):
            empty = auto_class.from_config(config, trust_remote_code=_trusted.get())
        return type(empty).from_pretrained(None, config=empty.config, state_dict=weights, **options)


def without_weights(auto_class: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """As `from_pretrained` would give it, but from the configuration alone."""
    with without_hub_kernels():
        model = auto_class.from_config(options["config"], dtype=options["dtype"], trust_remote_code=_trusted.get())
    return model.eval(), {"missing_keys": [], "unexpected_keys": [], "mismatched_keys": []}


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Some constructors, such as RWKV's on a GPU, fetch a kernel whatever `use_kernels` says, or else do without."""
    from transformers.integrations import hub_kernels  # slow to import, and tokenizers need none of it

    def refuse(name: str, *arguments: Any, **options: Any) -> Any:
        raise FileNotFoundError(f"{name} is native code from the hub, which clforget does not fetch")

    fetch, hub_kernels.get_kernel = hub_kernels.get_kernel, refuse
    try:
        yield
    finally:
        hub_kernels.get_kernel = fetch


@contextmanager
def silenced() -> Iterator[None]:
    """Without transformers' progress bars, and its report on a new head."""
    verbosity, bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if bars:
            transformers.logging.enable_progress_bar()


@contextmanager
def loading(model_id: str) -> Iterator[None]:
    """Around `from_pretrained`, to make a failure readable."""
    with nullcontext("") if Path(model_id).is_dir() else hub.reaching() as unreachable:
        try:
            with silenced(), RngStream("loading").active():  # weights that the checkpoint lacks are the same every time
                yield
        except UserError:
            raise
        except (OSError, ValueError, ImportError, SafetensorError, UnpicklingError) as error:
            if "trust_remote_code" in str(error):
                raise UserError(
                    f"model {model_id!r} comes with code of its own. If you trust it, give --trust-remote-code."
                ) from None
            if unreachable:
                raise UserError(
                    f"model {model_id!r} could not be loaded: it is neither a folder nor in the cache, and "
                    f"{unreachable}, or name a folder with a copy."
                ) from None
            raise UserError(
                f"model {model_id!r} could not be loaded. Check the id or folder, and the network.\n"
                f"  {first_line(error)}"
            ) from error

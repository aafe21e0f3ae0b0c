"""The built-in models by name, and the lookup of any model. It imports none until it is asked for."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

from antiphon.scheduler.errors import Unsupported

if TYPE_CHECKING:
    from antiphon.model_defs.base.model import Model

# The conformance suite runs on every entry.
MODELS = {
    "cascade": "antiphon.model_defs.cascade.model:Cascade",
    "easymagpie": "antiphon.model_defs.easymagpie.model:EasyMagpie",
    "mimi": "antiphon.model_defs.mimi.model:Loopback",
    "minicpm-o": "antiphon.model_defs.minicpm_o.model:MiniCpmO",
    "moshi": "antiphon.model_defs.moshi.model:Moshi",
    "personaplex": "antiphon.model_defs.moshi.model:PersonaPlex",
    "piper": "antiphon.model_defs.piper.model:Piper",
    "voicechat": "antiphon.model_defs.voicechat.model:VoiceChat",
}
DEFAULT_MODEL = "cascade"
DEFAULT_SPEECH_MODEL = "piper"
DEFAULT_FRAME_MODEL = "personaplex"
DEFAULT_CLONING_MODEL = "minicpm-o"


def find_model(model: str | type[Model]) -> type[Model]:
    """The class of a model, from a built-in name, a `package.module:Class` to import, or the class itself."""
    from antiphon.model_defs.base.model import Model

    found: object = model
    if isinstance(model, str) and (model in MODELS or ":" in model):
        try:
            found = pkgutil.resolve_name(MODELS.get(model, model))
        except (ImportError, AttributeError, ValueError) as error:
            raise Unsupported(f"the model {model!r} cannot be imported: {error}") from error
    elif not isinstance(model, type):
        raise Unsupported(f"there is no model {model!r}: the models are {', '.join(MODELS)}, or package.module:Class")
    if not (isinstance(found, type) and issubclass(found, Model)):
        raise Unsupported(f"the model {model!r} is not a subclass of antiphon.modeling.Model")
    missing = set(found.__abstractmethods__)
    if not hasattr(found, "kind"):
        missing.add("kind")
    if missing:
        raise Unsupported(f"the model {name_of(found)} does not define {', '.join(sorted(missing))}")
    return found


def name_of(model: type[Model]) -> str:
    """A model's built-in name, or else `package.module:Class`."""
    path = f"{model.__module__}:{model.__qualname__}"
    return next((name for name in MODELS if MODELS[name] == path), path)

"""The models by name. The conformance suite runs on every entry."""

from antiphon.model_defs.base.model import Model
from antiphon.model_defs.cascade.model import Cascade
from antiphon.model_defs.easymagpie.model import EasyMagpie
from antiphon.model_defs.mimi.model import Loopback
from antiphon.model_defs.minicpm_o.model import MiniCpmO
from antiphon.model_defs.moshi.model import Moshi, PersonaPlex
from antiphon.model_defs.piper.model import Piper
from antiphon.model_defs.voicechat.model import VoiceChat

MODELS: dict[str, type[Model]] = {
    "cascade": Cascade,
    "easymagpie": EasyMagpie,
    "mimi": Loopback,
    "minicpm-o": MiniCpmO,
    "moshi": Moshi,
    "personaplex": PersonaPlex,
    "piper": Piper,
    "voicechat": VoiceChat,
}

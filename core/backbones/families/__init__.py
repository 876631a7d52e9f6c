"""One adapter for each family of backbones. Only these know a family's attribute names."""

from crossreel.core.backbones.backbone import Backbone
from crossreel.core.backbones.families.clip import Clip
from crossreel.core.backbones.families.plain import DualEncoder, VisionOnly
from crossreel.core.backbones.families.sentence import SentenceEncoder
from crossreel.core.backbones.families.siglip import Siglip, SiglipNaFlex
from crossreel.core.backbones.files import BackboneFiles, cannot_load

BY_MODEL_TYPE: dict[str, type[Backbone]] = {"clip": Clip, "siglip": Siglip, "siglip2": SiglipNaFlex}


def adapter_for(files: BackboneFiles) -> Backbone:
    if files.modules:
        return SentenceEncoder(files)
    if family := BY_MODEL_TYPE.get(files.config.get("model_type", "")):
        return family(files)
    if not files.preprocessing:
        raise cannot_load(
            files.name,
            "it has neither the preprocessor_config.json of an image model nor the modules.json "
            "of a sentence encoder",
        )
    return DualEncoder(files) if "text_config" in files.config else VisionOnly(files)

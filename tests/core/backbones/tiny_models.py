"""A random model of each family, small enough to write in a moment."""

import json
import shutil

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from crossreel.core.backbones.encoder import Encoder, FeatureConfig
from crossreel.core.media import images
from crossreel.trainers import generated_videos

DUAL = ["clip", "siglip", "naflex", "chinese_clip"]
WITH_IMAGES, WITH_TEXTS = [*DUAL, "resnet", "vit"], [*DUAL, "sentence"]
TEXTS = ["red ball", "the blue ball ball"]
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
TOWER |= {"num_hidden_layers": 4}
VISION = TOWER | {"image_size": 32, "patch_size": 8}
TEXT = TOWER | {"max_position_embeddings": 40, "vocab_size": 99}
TEXT |= {"bos_token_id": 0, "eos_token_id": 1}
CROP = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
SQUARE = {"size": {"height": 32, "width": 32}}


def encoder(folder, **options):
    config = FeatureConfig(**{"precision": "fp32"} | options)
    return Encoder(str(folder), config, torch.device("cpu"))


def noise(shape=(45, 80), seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)
    return images.to_jpeg(Image.fromarray(pixels))


def embeddings(encoder, texts=TEXTS, **options):
    return np.stack([own["embedding"] for own, _ in encoder.encode_texts(texts, **options)])


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def _model_and_processor(family):
    t = transformers
    both = {"text_config": TEXT, "vision_config": VISION}
    match family:
        case "siglip":
            return t.SiglipModel(t.SiglipConfig(**both)), "Siglip", SQUARE
        case "naflex":
            both["vision_config"] = TOWER | {"patch_size": 8, "num_patches": 16}
            grid = {"patch_size": 8, "max_num_patches": 16}
            return t.Siglip2Model(t.Siglip2Config(**both)), "Siglip2", grid
        case "chinese_clip":
            return t.ChineseCLIPModel(t.ChineseCLIPConfig(**both)), "ChineseCLIP", CROP
        case "resnet":
            model = t.ResNetModel(t.ResNetConfig(hidden_sizes=[8], depths=[1]))
            return model, "ConvNext", {"size": 32, "crop_pct": 0.875}
        case "vit":
            return t.ViTModel(t.ViTConfig(**VISION), add_pooling_layer=False), "ViT", SQUARE
    return t.BertModel(t.BertConfig(**TEXT)), None, {}


def write(family, folder, clip):
    """The others take the tokenizer of `clip`, a folder."""
    torch.manual_seed(0)
    if family == "clip":
        generated_videos.write_backbone(folder, TOWER, TOWER)
        config = transformers.CLIPConfig.from_pretrained(folder)
        config.vision_config.patch_size = 8
        return transformers.CLIPModel(config).save_pretrained(folder)
    model, processor, settings = _model_and_processor(family)
    model.save_pretrained(folder)
    for file in clip.glob("tokenizer*"):
        shutil.copy(file, folder)
    if family == "naflex":  # with SigLIP 2's kind of tokenizer
        letters = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *"▁abcdefghijklmnopqrstuvwxyz"]
        merges = [("b", "a"), ("l", "l"), ("ba", "ll"), ("ball", "▁"), ("r", "e"), ("re", "d")]
        vocabulary = {word: id_ for id_, word in enumerate(letters + ["".join(m) for m in merges])}
        transformers.GemmaTokenizer(
            vocab=vocabulary, merges=merges, add_eos_token=True, padding_side="right"
        ).save_pretrained(folder)
    if processor:
        kind = {"image_processor_type": f"{processor}ImageProcessor"}
        return write_json(folder / "preprocessor_config.json", kind | settings)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3"}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in paths.items()]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 40, "do_lower_case": True})
    write_json(folder / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    dense = {"in_features": 16, "out_features": 8, "bias": False}
    write_json(folder / "2_Dense/config.json", dense | {"activation_function": "torch.nn.Tanh"})
    return save_file(
        {"linear.weight": torch.randn(8, 16) / 4}, folder / "2_Dense/model.safetensors"
    )

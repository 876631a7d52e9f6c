import copy
import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file

from crossreel import UserError
from crossreel.core.backbones.encoder import Encoder
from crossreel.core.media import images
from crossreel.core.runtime import storage
from tests.core.backbones.tiny_models import (
    DUAL,
    TEXTS,
    WITH_IMAGES,
    WITH_TEXTS,
    embeddings,
    encoder,
    noise,
    write_json,
)

CPU = torch.device("cpu")


def frame(encoder, jpeg):
    return next(encoder.encode_videos([[jpeg]]))["embedding"][0]


@pytest.fixture
def sentence(folder_of, tmp_path):
    return shutil.copytree(folder_of("sentence"), tmp_path / "sentence")


@pytest.mark.parametrize("family", WITH_IMAGES)
def test_frames_match_the_models_own_pipeline(folder_of, family):
    ours, model = (
        encoder(folder_of(family), crop=True),
        transformers.AutoModel.from_pretrained(folder_of(family)),
    )
    for shape in [(50, 50)] if family == "naflex" else [(45, 80), (71, 40), (20, 21)]:
        inputs = ours.backbone.processor(images.from_jpeg(noise(shape)), return_tensors="pt")
        output = getattr(model, "get_image_features", model)(**inputs, output_hidden_states=True)
        pooled = output.last_hidden_state[:, 0] if family == "vit" else output.pooler_output
        arrays = next(ours.encode_videos([[noise(shape)]]))
        expected = F.normalize(pooled.detach().flatten(1))
        np.testing.assert_allclose(arrays["embedding"], expected, atol=1e-3)
    assert arrays["taps"].shape[1] == len(ours.taps) == 3 * (family in DUAL[:3])
    for column, layer in enumerate(ours.taps):
        hidden = output.hidden_states[layer].detach()
        tap = F.layer_norm(hidden[:, 0] if family == "clip" else hidden.mean(1), [16])
        np.testing.assert_allclose(arrays["taps"][:, column], tap, atol=3e-3)


@pytest.mark.parametrize("family", DUAL)
def test_texts_match_the_models_own_pipeline(folder_of, family):
    ours = encoder(folder_of(family))
    model = transformers.AutoModel.from_pretrained(folder_of(family)).requires_grad_(False)
    padding = {"padding": "max_length", "max_length": 40} if family in DUAL[1:3] else {}
    for text, embedding in zip(TEXTS, embeddings(ours), strict=True):
        ids = ours.backbone.tokenizer([text], **padding, return_tensors="pt")["input_ids"]
        expected = F.normalize(model.get_text_features(input_ids=ids).pooler_output)[0]
        np.testing.assert_allclose(embedding, expected, atol=1e-3)


@pytest.mark.parametrize("family", WITH_TEXTS)
def test_all_tokens_that_fit_are_used_and_cuts_are_reported(folder_of, family):
    most = 77 if family == "clip" else 40
    texts = ["ball " * (most - 1), "ball " * most, "red"]
    for limit, lengths, cuts in (
        (None, [most, most, 2], [False, True, False]),
        (999, [most, most, 2], [False, True, False]),
        (32, [32, 32, 2], [True, True, False]),
    ):
        arrays, cut = zip(
            *encoder(folder_of(family), max_tokens=limit).encode_texts(texts), strict=True
        )
        assert ([len(own["tokens"]) for own in arrays], list(cut)) == (lengths, cuts)
        np.testing.assert_allclose(arrays[0]["embedding"], arrays[1]["embedding"], atol=1e-3)


@pytest.mark.parametrize("family", WITH_IMAGES)
def test_the_edges_of_a_picture_are_seen(folder_of, family):
    ours, grey = encoder(folder_of(family)), Image.new("RGB", (128, 72), "grey")
    for box in ((0, 0, 16, 16), (112, 56, 128, 72)):
        marked = grey.copy()
        marked.paste("red", box)
        assert (frame(ours, images.to_jpeg(marked)) != frame(ours, images.to_jpeg(grey))).any()


def test_a_description_restores_the_same_features(folder_of, tmp_path):
    whole, cropped = (encoder(folder_of("clip"), crop=crop) for crop in (False, True))
    moved = shutil.copytree(folder_of("clip"), tmp_path / "moved")
    again = Encoder.restore(json.loads(json.dumps(whole.describe())), CPU, moved)
    assert (again.key(), again.max_tokens) == (whole.key(), 77) and whole.key() != cropped.key()
    np.testing.assert_equal(frame(again, noise()), frame(whole, noise()))

    released = {k: v for k, v in whole.describe().items() if k != "crop"} | {"max_tokens": 32}
    old = Encoder.restore(released, CPU)
    assert (old.key(), old.max_tokens) == (cropped.key(), 32)
    np.testing.assert_equal(frame(old, noise()), frame(cropped, noise()))
    with pytest.raises(UserError, match="differs from that"):
        Encoder.restore(released, CPU, folder_of("siglip"))


def test_released_digests_and_keys_hold(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("siglip"), tmp_path / "model")
    content = storage.digest_of(
        [(f.name, storage.file_digest(f)) for f in sorted(folder.iterdir())]
    )
    write_json(folder / "notes" / "other.json", {})
    assert encoder(folder).key([1]) == storage.digest_of(2, content, False, [1])


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": True}, lambda states: states[0]),
        ({"pooling_mode": "max"}, lambda states: states.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
        ({"pooling_mode": "mean", "include_prompt": False}, lambda states: states[1:].mean(0)),
    ],
)
def test_a_sentence_encoder_follows_its_configs(sentence, pooling, pool):
    write_json(sentence / "1_Pooling/config.json", pooling)
    prompts = {"query": "green ", "passage": "blue "}
    write_json(sentence / "config_sentence_transformers.json", {"prompts": prompts})
    ours, model = encoder(sentence), transformers.AutoModel.from_pretrained(sentence)
    dense = load_file(sentence / "2_Dense/model.safetensors")["linear.weight"]
    for documents, prompt in zip((False, True), prompts.values(), strict=True):
        shouted = embeddings(ours, [text.upper() for text in TEXTS], documents=documents)
        for text, embedding in zip(TEXTS, shouted, strict=True):
            ids = ours.backbone.tokenizer([prompt + text], return_tensors="pt")["input_ids"]
            expected = (dense @ pool(model(ids).last_hidden_state[0].detach())).tanh()
            np.testing.assert_allclose(embedding, expected / expected.norm(), atol=1e-3)


def test_a_sentence_encoders_folders_count_and_its_case_is_kept(sentence):
    before = encoder(sentence).key()
    write_json(sentence / "1_Pooling/config.json", {"pooling_mode": "max"})
    assert encoder(sentence).key() != before
    write_json(sentence / "sentence_bert_config.json", {"do_lower_case": False})
    lower, upper = embeddings(encoder(sentence), ["red", "RED"])
    assert (lower != upper).any()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", None, "neither the preprocessor_config.json"),
        ("modules.json", [{"type": "a.Transformer", "path": ""}], "its modules are Transformer,"),
        ("modules.json", [{"type": "a.Transformer", "path": "../a"}], "outside its folder"),
        ("modules.json", ["Transformer"], "must list types and paths"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median', is not understood"),
        ("2_Dense/config.json", {"in_features": 3, "out_features": 3}, "2_Dense is not"),
        ("2_Dense/model.safetensors", None, "pickled weights are never opened"),
    ],
)
def test_a_sentence_encoder_that_is_not_understood_is_refused(sentence, file, content, message):
    write_json(sentence / file, content) if content else (sentence / file).unlink()
    with pytest.raises(UserError, match=message):
        embeddings(encoder(sentence))


def test_a_missing_tower_is_named(folder_of):
    with pytest.raises(UserError, match="encodes no text"):
        embeddings(encoder(folder_of("resnet")))
    with pytest.raises(UserError, match="encodes only text"):
        frame(encoder(folder_of("sentence")), noise())


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_frozen_layers_follow_their_weights(folder_of, family):
    from peft import LoraConfig, get_peft_model

    ours = encoder(folder_of(family))
    tower, pixels = ours.vision, ours.pixels([noise()])
    original, state = tower(pixels).embedding, copy.deepcopy(tower.state_dict())

    def has_changed():
        embedding = tower(pixels).embedding
        torch.testing.assert_close(embedding, copy.deepcopy(tower)(pixels).embedding)
        return not torch.allclose(embedding, original, atol=1e-5)

    tower.state_dict()["tower.encoder.layers.0.mlp.fc1.weight"][1:] *= 3
    assert has_changed()
    tower.load_state_dict(state)
    assert not has_changed()

    adapted = get_peft_model(tower, LoraConfig(target_modules=["fc1"], init_lora_weights=False))
    expected = copy.deepcopy(tower)(pixels).embedding
    assert expected.requires_grad
    adapted.merge_and_unload()
    assert has_changed()
    torch.testing.assert_close(tower(pixels).embedding, expected, atol=1e-4, rtol=0)
    assert {own.dtype for own in tower.to(torch.float64).state_dict().values()} == {torch.float64}
    torch.testing.assert_close(tower(pixels).embedding, expected, atol=1e-4, rtol=0)
    assert tower.state_dict().keys() == state.keys()


def test_loading_leaves_the_hosts_logging_alone(folder_of, capfd):
    logging, folder = transformers.logging, folder_of("siglip")
    level = logging.get_verbosity()
    logging.enable_progress_bar()
    logging.set_verbosity_info()
    capfd.readouterr()
    try:
        embeddings(encoder(folder))
        assert (logging.get_verbosity(), logging.is_progress_bar_enabled()) == (logging.INFO, True)
        assert logging.set_tqdm_hook(None) is None and not capfd.readouterr().err
    finally:
        logging.set_verbosity(level)

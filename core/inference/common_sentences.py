"""Everyday descriptions of video. With no training captions, these serve as the hubness bank."""

import numpy as np
import torch

from crossreel.core.backbones.encoder import Encoder
from crossreel.core.data.feature_cache import FeatureCache
from crossreel.core.data.stream_features import Encoders
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute.world import World

_SUBJECTS = ("a man", "a woman", "a child", "a group of people")
_ACTIONS = (
    "talking to the camera, walking outside, cooking in a kitchen, singing on a stage, dancing, "
    "playing a sport, driving a vehicle, sitting in a room, working with tools, eating, "
    "playing with an animal, being interviewed, showing a product, swimming, using a computer, "
    "playing an instrument, laughing, fighting, giving a speech, shopping"
)
_SCENES = (
    "a cartoon, a video game, a news report, a movie scene, a music video, an advertisement, "
    "text on a screen, a slide show, a city street, a landscape, the sea, a forest, a crowd, "
    "a car on a road, an aircraft, a dog, a cat, wild animals, birds, food on a plate, a machine, "
    "a building, a living room, an office, a classroom, a hospital, a stadium, toys, clothes, "
    "a close-up of hands, a fire, the night sky, snow, a garden, a train, a television show"
)
_SENTENCES = [f"{who} is {what}" for who in _SUBJECTS for what in _ACTIONS.split(", ")] + [
    f"a video of {scene}" for scene in _SCENES.split(", ")
]


def common_bank(encoders: Encoders) -> torch.Tensor:
    def cache_for(encoder: Encoder) -> FeatureCache:  # apart, so that it is found at once
        return FeatureCache(encoder, storage.user_cache() / "common sentences", World())

    arrays = encoders.text_features(_SENTENCES, cache_for, with_tokens=False).read_arrays(
        _SENTENCES
    )
    return torch.from_numpy(np.stack([own["embedding"] for own in arrays])).float()

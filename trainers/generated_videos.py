"""Small real videos with known moments, and a tiny backbone to read them, made on the spot.

Coloured balls fade in, cross a slowly changing background and fade out, so there are no cuts. In
each video one ball appears twice, going opposite ways: no single frame tells those two apart.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import av
import numpy as np
from PIL import Image

from crossreel.core.types import Query, Window

Sizes = dict[str, int]
SIDE, RATE = 32, 2
COLOURS = {
    "red": (230, 30, 30),
    "green": (30, 210, 50),
    "blue": (40, 60, 240),
    "yellow": (240, 230, 40),
    "white": (250, 250, 250),
}
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
_OPPOSITE = {"left": "right", "right": "left", "up": "down", "down": "up"}
_PHRASES = ("the {} ball moves {}", "a {} ball is going {}", "{} ball rolls {}")
WORDS = sorted({*" ".join(_PHRASES).split(), *COLOURS, *DIRECTIONS} - {"{}"})


@dataclass
class Event:
    colour: str
    direction: str
    windows: Sequence[Window]

    def sentence(self, rng: np.random.Generator) -> str:
        return str(rng.choice(_PHRASES)).format(self.colour, self.direction)


def pick_events(windows: Sequence[Sequence[Window]], rng: np.random.Generator) -> list[Event]:
    """An event for each list of windows. The first two differ only in direction."""
    colours = rng.permutation(list(COLOURS)).tolist()
    directions = rng.choice(list(DIRECTIONS), len(windows)).tolist()
    looks = zip([colours[0], *colours], [_OPPOSITE[directions[0]], *directions], strict=False)
    return [Event(*look, own) for own, look in zip(windows, looks, strict=False)]


def draw(events: Iterable[Event], duration: float, rng: np.random.Generator) -> np.ndarray:
    """[frames, height, width, 3], RATE frames a second."""
    times = (np.arange(round(duration * RATE)) + 0.5) / RATE
    shade = 105 + 12 * np.sin(times[:, None] * rng.uniform(0.05, 0.2, 3) + rng.uniform(0, 6, 3))
    frames = np.tile(shade[:, None, None].astype(np.float32), (1, SIDE, SIDE, 1))
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, SIDE)] * 2), -1)
    for event in events:
        heading = np.array(DIRECTIONS[event.direction])
        for start, end in event.windows:
            opacity = np.clip(np.minimum(times - start, end - times) + 0.5, 0, 1)
            seen = opacity > 0
            travelled = 1.4 * ((times[seen] - start) / (end - start) - 0.5)
            centres = travelled[:, None] * heading + rng.uniform(-0.4, 0.4) * heading[::-1]
            distance = np.linalg.norm(grid - centres[:, None, None], axis=-1)
            cover = np.clip((0.4 - distance) * 12, 0, 1) * opacity[seen, None, None]
            frames[seen] += cover[..., None] * (COLOURS[event.colour] - frames[seen])
    return frames.round().astype(np.uint8)


def write_video(path: Path, frames: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "ultrafast", "threads": "1"})
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        for frame in frames:
            container.mux(
                stream.encode(
                    av.VideoFrame.from_ndarray(frame).reformat(format="yuv420p", threads=1)
                )
            )
        container.mux(stream.encode())


def write_scenes(
    folder: Path,
    videos: dict[str, int],
    scene: Callable[[], tuple[list[Event], float]],
    rng: np.random.Generator,
) -> dict[str, Path]:
    """Write folder/videos, and an annotation file for each split of so many videos. `scene` gives
    each video's events and duration."""
    files, qids = {}, count()
    for split, total in videos.items():
        queries = []
        for number in range(total):
            (events, duration), name = scene(), f"{split}{number:03d}"
            write_video(folder / "videos" / f"{name}.mp4", draw(events, duration, rng))
            queries += [
                Query(next(qids), e.sentence(rng), name, [*e.windows], duration) for e in events
            ]
        files[split] = folder / f"{split}.jsonl"
        files[split].write_text("".join(json.dumps(query.to_json()) + "\n" for query in queries))
    return files


def write_moment_set(folder: Path, videos: dict[str, int], seed: int = 0) -> dict[str, Path]:
    """Videos of about half a minute, with four events one after another."""
    rng = np.random.default_rng(seed)

    def scene() -> tuple[list[Event], float]:
        edges = rng.uniform((0.5, 4), (3, 9), (4, 2)).cumsum().round(1).reshape(4, 2)
        windows = [[(start, end)] for start, end in rng.permutation(edges).tolist()]
        return pick_events(windows, rng), round(edges[-1, 1] + 1)

    return write_scenes(folder, videos, scene, rng)


def write_pair_set(folder: Path, images: dict[str, int], seed: int = 0) -> Path:
    """Write stills of one or two balls, labelled by colour, and return their manifest."""
    rng, rows = np.random.default_rng(seed), []
    (folder / "images").mkdir(parents=True)
    for split, total in images.items():
        for number in range(total):
            events = pick_events([[(0.0, 4.0)]] * 3, rng)[1 : rng.integers(2, 4)]
            name = f"images/{split}{number:03d}.png"
            Image.fromarray(draw(events, 4, rng)[1]).save(folder / name)
            text = " ".join(event.sentence(rng) for event in events)
            rows.append(
                {"image": name, "text": text, "labels": [e.colour for e in events], "split": split}
            )
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "pairs.jsonl"


def write_backbone(
    folder: Path, vision: Sizes | None = None, text: Sizes | None = None, projection: int = 64
) -> None:
    """CLIP's architecture, untrained, and tiny unless sizes are given. Its features keep colour
    and place, but its towers are not aligned, so all that a model gets right was learned."""
    import tokenizers
    import torch
    import transformers

    from crossreel.core.backbones.backbone import quiet_transformers

    vocabulary = {word: id_ for id_, word in enumerate(["<unk>", *WORDS, "<end>"])}
    end = vocabulary["<end>"]
    tower = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    tower["num_hidden_layers"] = 4
    ids = {
        "vocab_size": len(vocabulary),
        "bos_token_id": 0,
        "eos_token_id": end,
        "pad_token_id": end,
    }
    config = transformers.CLIPConfig(
        text_config=tower | ids | (text or {}),
        vision_config=tower | {"image_size": SIDE, "patch_size": SIDE} | (vision or {}),
        projection_dim=projection,
    )
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = transformers.CLIPModel(config)
        # One patch, with filters that vary smoothly across it, so that near places look alike.
        embeddings = model.vision_model.embeddings
        coarse = torch.randn(config.vision_config.hidden_size, 3, 2, 2) / SIDE**2
        embeddings.patch_embedding.weight[:] = torch.nn.functional.interpolate(
            coarse, SIDE, mode="bilinear"
        )
        for layer in model.vision_model.encoder.layers:
            layer.self_attn.v_proj.weight *= 4
    with quiet_transformers():
        model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <end>", special_tokens=[("<end>", end)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="<unk>", pad_token="<end>", eos_token="<end>"
    ).save_pretrained(folder)
    side = config.vision_config.image_size
    size = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
    processor = {"image_processor_type": "CLIPImageProcessor", **size}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))

"""Subtitles for a video that has none."""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from crossreel.core.backbones.backbone import quiet_transformers
from crossreel.core.backbones.files import BackboneFiles, find_backbone
from crossreel.core.formats.subtitles import Cue
from crossreel.core.media.tracks import SPEECH_RATE, read_sound
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute import hardware
from crossreel.core.runtime.disk_cache import DiskCache, remembered_digest
from crossreel.core.runtime.errors import UserError, require

DEFAULT_WHISPER = "openai/whisper-base"
_TRANSCRIPTS, _TRANSCRIPT_VERSION = DiskCache("transcripts", gigabytes=1), 1
_STEP = SPEECH_RATE // 10
"""Samples. Loudness is measured over steps, and the lengths below count them."""
_WINDOW, _LONG_PAUSE, _MARGIN = 300, 20, 2
_SILENT_DB, _BELOW_LOUDEST_DB = -60, 35
_NO_SPEECH = 0.6


def sounding_windows(blocks: Iterable[np.ndarray]) -> Iterator[tuple[float, np.ndarray]]:
    """The stretches that are not silent, each with its time. None is longer than Whisper's 30 s,
    and each ends at a long pause, or else where it is quietest."""
    blocks, sound, passed = iter(blocks), np.empty(0, np.float32), 0
    while True:
        while len(sound) <= _WINDOW * _STEP and (block := next(blocks, None)) is not None:
            sound = np.concatenate([sound, block])
        steps = min(len(sound) // _STEP, _WINDOW)
        if not steps:
            return
        power = np.square(sound[: steps * _STEP]).reshape(steps, _STEP).mean(1)
        decibels = 10 * np.log10(power + 1e-12)
        loud = np.flatnonzero(decibels > max(_SILENT_DB, decibels.max() - _BELOW_LOUDEST_DB))
        if not len(loud) or loud[0] > _MARGIN:
            taken = loud[0] - _MARGIN if len(loud) else steps
        else:
            pauses = loud[np.diff(loud, append=steps) > _LONG_PAUSE]
            if len(pauses):
                taken = pauses[0] + 1 + _MARGIN
            elif steps == _WINDOW:
                quiet = np.convolve(power, np.ones(3), "same")[_WINDOW // 2 : -1]
                taken = _WINDOW // 2 + quiet.argmin()
            else:
                taken = steps
            yield passed * _STEP / SPEECH_RATE, sound[: taken * _STEP]
        sound, passed = sound[taken * _STEP :], passed + int(taken)


class Whisper:
    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def files(self) -> BackboneFiles:
        try:
            files = find_backbone(self.name)
        except UserError as error:
            raise UserError(str(error).replace("--backbone", "--whisper")) from error
        require(
            files.config.get("model_type") == "whisper",
            f"{self.name} is not a Whisper model. Give --whisper one, such as {DEFAULT_WHISPER}.",
        )
        return files

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        device = hardware.default_device()
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        model = WhisperForConditionalGeneration.from_pretrained(self.files.folder, dtype=dtype)
        return model.to(device).eval(), WhisperProcessor.from_pretrained(self.files.folder)

    def transcribe(self, video: Path) -> list[Cue]:
        """The result is kept in the user's cache folder."""

        def listen() -> bytes:
            cues = [
                (round(at + start, 2), round(at + end, 2), text)
                for at, sound in sounding_windows(read_sound(video))
                for start, end, text in self.recognise(sound)
            ]
            return json.dumps(cues).encode()

        key = storage.digest_of(_TRANSCRIPT_VERSION, self.files.identity, remembered_digest(video))
        return [Cue(*cue) for cue in json.loads(_TRANSCRIPTS.get_or_make(key, listen))]

    @torch.no_grad()
    @quiet_transformers()
    def recognise(self, sound: np.ndarray) -> list[tuple[float, float, str]]:
        """Up to 30 s of sound, in any language."""
        model, processor = self._loaded
        heard = processor(
            sound, sampling_rate=SPEECH_RATE, return_tensors="pt", return_attention_mask=True
        )
        features, seconds = (
            heard.input_features.to(model.device, model.dtype),
            len(sound) / SPEECH_RATE,
        )
        segments = model.generate(
            features,
            attention_mask=heard.attention_mask,
            return_timestamps=True,
            return_segments=True,
            # Whisper's own rule for music and noise, over which it would make words up.
            no_speech_threshold=_NO_SPEECH,
            logprob_threshold=-1.0,
            temperature=0.0,
        )["segments"][0]
        said = [
            (
                float(own["start"]),
                min(float(own["end"]), seconds),
                processor.decode(own["tokens"], skip_special_tokens=True),
            )
            for own in segments
        ]
        return [
            (start, end, text.strip()) for start, end, text in said if text.strip() and start < end
        ]

"""`predict`, `evaluate` and `find`."""

from pathlib import Path
from typing import TYPE_CHECKING

from crossreel.api.paths import Name, local
from crossreel.cluster import environment
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError, os_errors_explained, require

if TYPE_CHECKING:
    from crossreel.core.inference.finder import Moment


@os_errors_explained()
def predict(
    *,
    videos: Name,
    queries: Name,
    out: Name,
    model: Name | None = None,
    backbone: Name | None = None,
    fps: float | None = None,
    columns: str | None = None,
) -> None:
    """Predict windows for a file of queries, in QVHighlights' submission format.

    Args:
        videos: Folder of videos, or of the model's first stream.
        queries: Moment annotations in any form; windows are not needed.
        out: The JSON Lines file to write.
        model: A VMRNet run. Without one, the backbone answers zero-shot.
        backbone: Hugging Face id or folder. With a model, where its backbone now is.
        fps: Frames a second, for zero-shot (default 0.5).
        columns: The queries' own headings, as for `prepare`.
    """
    from crossreel.core.formats.annotations import read_queries
    from crossreel.core.inference.finder import Finder
    from crossreel.core.metrics.evaluate import is_submission, submission

    asked, target = read_queries(local(queries), columns), environment.output_location(out)
    require(
        not storage.exists(target) or is_submission(target),
        f"{out} exists and holds something other than predictions. Choose another --out.",
    )
    predictions = Finder(model, backbone, fps).predict(local(videos), asked)
    storage.write_bytes(target, submission(asked, predictions))


@os_errors_explained()
def evaluate(
    *,
    data: Name | None = None,
    split: str | None = None,
    model: Name | None = None,
    backbone: Name | None = None,
    predictions: Name | None = None,
    annotations: Name | None = None,
    columns: str | None = None,
) -> dict[str, float]:
    """Score a model on prepared data, or a file of predicted windows against annotations.

    Args:
        data: Folder or URL made by `crossreel prepare`.
        split: train, val or test. Default: test, or val where there is none.
        model: A run of any kind. Without one, the backbone answers zero-shot.
        backbone: Hugging Face id or folder. With a model, where its backbone now is.
        predictions: In place of --data: JSON Lines, as `predict` writes.
        annotations: For --predictions: moment annotations in any form.
        columns: The annotations' own headings, as for `prepare`.
    """
    if data and not (predictions or annotations or columns):
        from crossreel.trainers.evaluation import evaluate_data

        return evaluate_data(data, split, model, backbone)
    if predictions and annotations and not (data or model or backbone):
        from crossreel.core.metrics.evaluate import evaluate_files

        return evaluate_files(local(predictions), local(annotations), columns, split)
    raise UserError("Give either --data, perhaps with --model, or --predictions and --annotations.")


@os_errors_explained()
def find(
    video: Name,
    query: str,
    *,
    model: Name | None = None,
    backbone: Name | None = None,
    top: int = 5,
    all: bool = False,
    transcribe: bool = False,
    whisper: Name | None = None,
    sentence_encoder: Name | None = None,
    fps: float | None = None,
    clips: Name | None = None,
    timeline: Name | None = None,
) -> "list[Moment]":
    """Find the moments of one video that show or say what is asked.

    Args:
        video: A video of any length, or its file of the model's first stream.
        query: A sentence, or the path of a picture.
        model: A VMRNet run. Without one, the backbone answers zero-shot.
        backbone: Hugging Face id or folder. With a model, where its backbone now is.
        top: How many moments.
        all: Every moment that probably matches, which may be none, in place of the top ones.
        transcribe: Make subtitles if the video has none. They are kept for later calls.
        whisper: The model that transcribes: a Hugging Face id or folder.
        sentence_encoder: The model that embeds subtitles: a Hugging Face id or folder.
        fps: Frames a second, for zero-shot (default 0.5).
        clips: Cut the moments into this folder, as MP4 files.
        timeline: Draw the moments under thumbnails of the video, into this PNG file.
    """
    from crossreel.core.inference.finder import Finder
    from crossreel.core.search.query import Query
    from crossreel.core.search.searchers.one_video import find_in
    from crossreel.core.search.speech.searcher import SpeechSearcher, chosen_models

    require(Path(video).is_file(), f"{video} is not a file. Give the path of a video.")
    require(not timeline or str(timeline).lower().endswith(".png"), "--timeline must end in .png.")
    asked = Query.typed(query, top, all)  # a mistyped picture fails before any model loads
    encoded = Finder(model, backbone, fps).encode(video)
    speech = SpeechSearcher(**chosen_models(transcribe, whisper, sentence_encoder))
    moments = find_in(encoded, asked, speech)
    if clips:
        encoded.cut(moments, local(clips))
    if timeline:
        encoded.draw(moments, local(timeline), None if asked.picture else asked.text)
    return moments


@os_errors_explained()
def export_backbone(model: Name, *, out: Name, backbone: Name | None = None) -> None:
    """Write a run's tuned backbone as a plain transformers folder.

    Args:
        model: A run that was trained with --tune.
        out: New folder or URL.
        backbone: Where the original backbone now is, if it has moved.
    """
    import torch

    from crossreel.core.backbones import tuning
    from crossreel.core.inference.saved_model import SavedModel

    saved = SavedModel.open(model)
    require(saved.tuned_weights, f"{model} did not tune its backbone. Train it with --tune.")
    encoder = saved.encoder(torch.device("cpu"), backbone)
    tuning.export_backbone(encoder, environment.output_location(out))

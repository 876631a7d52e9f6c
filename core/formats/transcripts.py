"""A folder of subtitles that are named after their videos."""

from collections import defaultdict
from pathlib import Path

from crossreel.core.formats.features.feature_files import Names
from crossreel.core.formats.subtitles import SUBTITLE_SUFFIXES, Cue, read_cues, video_of
from crossreel.core.media.listing import list_files
from crossreel.core.runtime.errors import require


class Transcripts:
    def __init__(self, folder: Path) -> None:
        self.path, self.name = folder, folder.name
        self._files = defaultdict(list)
        for file in list_files(folder, SUBTITLE_SUFFIXES):
            self._files[video_of(file)].append(folder / file)
        require(self._files, f"{folder} holds no .srt or .vtt files. Check --transcripts.")
        self.find = Names(self._files, folder).find

    def cues(self, key: str) -> list[Cue]:
        """In every language that the video has."""
        return [cue for file in self._files[key] for cue in read_cues(file)]

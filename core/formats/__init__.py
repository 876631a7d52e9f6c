"""Users' files: annotations, captions, subtitles, manifests and features."""

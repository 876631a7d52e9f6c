"""What is said in videos: subtitles, transcripts, and search over their lines."""

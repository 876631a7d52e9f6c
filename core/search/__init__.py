"""An index of folders of videos and photos, and search over it."""

"""An index of a folder of videos or images, and search over it."""

"""Ready features, of videos, queries and pairs."""

"""From users' files to shards, features and batches."""

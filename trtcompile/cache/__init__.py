"""The caches on disk, which processes share."""

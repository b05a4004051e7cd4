"""The pipeline: a graph, a target and choices in, an artifact out."""

"""Typed facts about FX nodes, and the edits that keep them true."""

"""The bytes of a saved model, as docs/file-format.md specifies them."""

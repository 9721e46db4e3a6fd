"""`.ufz`, the native format, which docs/ufz.md describes."""

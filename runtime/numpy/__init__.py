"""The `numpy` back end: generated Python over planned buffers."""

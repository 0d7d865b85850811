"""The vLLM plugin. Its entry point is in `_deferfuse_autoload.py`."""

"""The SGLang plugin. Its entry points are in `_deferfuse_autoload.py`."""

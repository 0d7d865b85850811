"""Plugins that run vLLM and SGLang on the device, and the step that they share: docs/serving.md."""

"""The models of the sweep: a tiny random one of each family, and six with real weights."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers

from tests.models import inputs


@dataclass(frozen=True)
class Tiny:
    architecture: str
    batch: Callable
    settings: dict = field(default_factory=dict)

    def build(self):
        kind = getattr(transformers, self.architecture)
        model = kind(kind.config_class(**self.settings)).eval()
        # Dropout draws other numbers on each device, but batch statistics can be compared.
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.train()
        return model


@dataclass(frozen=True)
class Pretrained:
    architecture: str
    batch: Callable
    repository: str

    def build(self):
        kind = getattr(transformers, self.architecture)
        # With batch statistics, the CPU's own ResNet-50 gradients are 2% from its float64 ones.
        return kind.from_pretrained(self.repository, dtype="float32").eval()


_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_VOCABULARY = {"vocab_size": 96, **_SPECIAL_TOKENS}
_STACK = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LAYERS = {**_STACK, "intermediate_size": 48}
_TEXT = {**_LAYERS, **_VOCABULARY, "max_position_embeddings": 64}
_GROUPED = {**_TEXT, "num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_DEEPSEEK = {
    **_TEXT,
    **_EXPERTS,
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 8,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
_RELATIVE = {**_TEXT, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
_T5 = {
    **_VOCABULARY,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 48,
    "num_layers": 2,
    "num_heads": 4,
    "decoder_start_token_id": 0,
}
_ENCODER_DECODER = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}
_WHISPER = {
    **_ENCODER_DECODER,
    **_VOCABULARY,
    "num_mel_bins": 16,
    "max_source_positions": 20,
    "max_target_positions": 16,
    "decoder_start_token_id": 1,
}
_WAVEFORM = {
    **_LAYERS,
    **_VOCABULARY,
    "conv_dim": (16, 16, 16),
    "conv_stride": (5, 2, 2),
    "conv_kernel": (10, 3, 3),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}
_MMS = {
    **_WAVEFORM,
    "adapter_attn_dim": 8,
    "do_stable_layer_norm": True,
    "feat_extract_norm": "layer",
    "conv_bias": True,
}
_PATCHES = {"image_size": 32, "patch_size": 8}
_TWO_TOWERS = {"text_config": _TEXT, "vision_config": {**_LAYERS, **_PATCHES}}
_SWIN = {
    "image_size": 32,
    "patch_size": 2,
    "embed_dim": 16,
    "depths": [2, 2],
    "num_heads": [2, 4],
    "window_size": 4,
}
_STAGES = {"hidden_sizes": [16, 32], "depths": [1, 2]}
_RESNET = {**_STAGES, "embedding_size": 8, "image_size": 64}
_DETR = {
    **_ENCODER_DECODER,
    "image_size": 64,
    "num_queries": 6,
    "num_labels": 5,
    "backbone_config": {**_RESNET, "model_type": "resnet", "out_features": ["stage2"]},
}

TINY = {
    "qwen2": Tiny("Qwen2ForCausalLM", inputs.text, _GROUPED),
    "qwen3": Tiny("Qwen3ForCausalLM", inputs.text, _GROUPED),
    "qwen3-moe": Tiny("Qwen3MoeForCausalLM", inputs.text, _GROUPED | _EXPERTS | {"num_experts": 4}),
    "deepseek-v2": Tiny("DeepseekV2ForCausalLM", inputs.text, _DEEPSEEK),
    "deepseek-v3": Tiny("DeepseekV3ForCausalLM", inputs.text, _DEEPSEEK),
    "gemma": Tiny("GemmaForCausalLM", inputs.text, _GROUPED),
    "gemma2": Tiny("Gemma2ForCausalLM", inputs.text, _GROUPED | {"sliding_window": 4}),
    "gemma3": Tiny("Gemma3ForCausalLM", inputs.text, _GROUPED | {"sliding_window": 4}),
    "llama": Tiny("LlamaForCausalLM", inputs.text, _GROUPED),
    "mistral": Tiny("MistralForCausalLM", inputs.text, _GROUPED | {"sliding_window": 4}),
    "gpt2": Tiny("GPT2LMHeadModel", inputs.text, _STACK | _VOCABULARY),
    "opt": Tiny("OPTForCausalLM", inputs.text, _TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 16}),
    "bloom": Tiny("BloomForCausalLM", inputs.text, _STACK | _VOCABULARY),
    "falcon": Tiny("FalconForCausalLM", inputs.text, _STACK | _VOCABULARY),
    "stablelm": Tiny("StableLmForCausalLM", inputs.text, _GROUPED),
    "whisper": Tiny("WhisperForConditionalGeneration", inputs.spectrogram, _WHISPER),
    "wav2vec2": Tiny("Wav2Vec2ForCTC", inputs.waveform, _WAVEFORM),
    "mms": Tiny("Wav2Vec2ForCTC", inputs.waveform, _MMS),
    "hubert": Tiny("HubertForCTC", inputs.waveform, _WAVEFORM),
    "dinov2": Tiny("Dinov2ForImageClassification", inputs.resized_image, _STACK | _PATCHES),
    "siglip": Tiny("SiglipModel", inputs.captioned_image, _TWO_TOWERS),
    "clip": Tiny("CLIPModel", inputs.captioned_image, _TWO_TOWERS),
    "swin": Tiny("SwinForImageClassification", inputs.image, _SWIN),
    "convnext": Tiny(
        "ConvNextForImageClassification",
        inputs.image,
        _STAGES | {"num_stages": 2, "image_size": 32, "layer_scale_init_value": 0.5},
    ),
    "vit": Tiny("ViTForImageClassification", inputs.image, _LAYERS | _PATCHES),
    "resnet": Tiny("ResNetForImageClassification", inputs.image, _RESNET),
    "detr": Tiny("DetrForObjectDetection", inputs.boxed_image, _DETR),
    "bert": Tiny("BertForMaskedLM", inputs.text, _TEXT),
    "albert": Tiny("AlbertForMaskedLM", inputs.text, _TEXT),
    "electra": Tiny("ElectraForMaskedLM", inputs.text, _TEXT),
    "roberta": Tiny("RobertaForMaskedLM", inputs.text, _TEXT),
    "deberta": Tiny("DebertaForMaskedLM", inputs.text, _RELATIVE),
    "deberta-v2": Tiny("DebertaV2ForMaskedLM", inputs.text, _RELATIVE | {"position_buckets": 8}),
    "t5": Tiny("T5ForConditionalGeneration", inputs.translation, _T5),
    "mt5": Tiny("MT5ForConditionalGeneration", inputs.translation, _T5),
}

PRETRAINED = {
    each.repository.partition("/")[2]: each
    for each in (
        Pretrained("GPT2LMHeadModel", inputs.text, "distilbert/distilgpt2"),
        Pretrained("BertForMaskedLM", inputs.text, "google-bert/bert-base-uncased"),
        Pretrained("T5ForConditionalGeneration", inputs.translation, "google/flan-t5-small"),
        Pretrained("ResNetForImageClassification", inputs.image, "microsoft/resnet-50"),
        Pretrained("ViTForImageClassification", inputs.image, "google/vit-base-patch16-224"),
        Pretrained("WhisperForConditionalGeneration", inputs.spectrogram, "openai/whisper-tiny"),
    )
}

"""Hugging Face model folders with random weights, so that the examples run with no download."""

import json
import string
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers


def _save(folder: Path, model: type, config: transformers.PretrainedConfig, *others) -> str:
    torch.manual_seed(0)
    for part in (model(config), *others):
        part.save_pretrained(folder)
    return str(folder)


def _tokenizer(words: int) -> transformers.PreTrainedTokenizerFast:
    """The most frequent words of Python's manual."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(
        vocab_size=words, special_tokens=["[PAD]", "[UNK]"], show_progress=False
    )
    tokenizer.train_from_iterator(topics.values(), trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", unk_token="[UNK]"
    )


def distilbert(folder: Path, width: int, layers: int, dropout: float = 0.0) -> str:
    config = transformers.DistilBertConfig(
        vocab_size=8 * width,
        dim=width,
        hidden_dim=4 * width,
        n_layers=layers,
        n_heads=max(2, width // 64),
        max_position_embeddings=128,
        **dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], dropout),
    )
    model = transformers.DistilBertForSequenceClassification
    return _save(folder, model, config, _tokenizer(config.vocab_size))


def gpt2(folder: Path, width: int, layers: int) -> str:
    config = transformers.GPT2Config(
        vocab_size=8 * width,
        n_embd=width,
        n_layer=layers,
        n_head=max(2, width // 64),
        n_positions=128,
        bos_token_id=0,
        eos_token_id=0,
        **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    )
    return _save(folder, transformers.GPT2LMHeadModel, config, _tokenizer(config.vocab_size))


def _encoder(width: int, layers: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": max(2, width // 64),
    }


def vit(folder: Path, width: int, layers: int) -> str:
    config = transformers.ViTConfig(**_encoder(width, layers), num_labels=10)
    processor = transformers.ViTImageProcessorPil()
    return _save(folder, transformers.ViTForImageClassification, config, processor)


def wav2vec2(folder: Path, width: int, layers: int) -> str:
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({each: i for i, each in enumerate(letters)}))
    config = transformers.Wav2Vec2Config(
        **_encoder(width, layers),
        vocab_size=len(letters),
        conv_dim=[width // 2] * 7,
        num_conv_pos_embedding_groups=16 if width % 256 == 0 else 2,
    )
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    extractor = transformers.Wav2Vec2FeatureExtractor()
    return _save(folder, transformers.Wav2Vec2ForCTC, config, tokenizer, extractor)

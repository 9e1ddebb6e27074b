"""Text, vision and speech models of `transformers`. Only sizes differ from each default config."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .cases import CLASSES, ROWS, Case, Inputs, classes, images, padding_mask

WORDS, LENGTH, PAD, END = 67, 12, 1, 2

# Each size under the names that configs have for it.
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size n_embd d_model dim pooler_hidden_size": 32,
    "intermediate_size ffn_dim d_ff d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size": 40,
    "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers": 1,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim d_kv": 8,
    "embedding_size": 24,
    "pad_token_id": PAD,
    "bos_token_id eos_token_id decoder_start_token_id forced_eos_token_id": END,
    "image_size": 32,
    "patch_size": 8,
}
SIZES = {name: size for names, size in _SIZES.items() for name in names.split()}


def _tokens(length: int = LENGTH) -> Inputs:
    mask = padding_mask(length)
    ids = torch.randint(END + 1, WORDS, mask.shape).scatter(1, mask.sum(1, keepdim=True) - 1, END)
    return {"input_ids": ids.masked_fill(mask == 0, PAD), "attention_mask": mask}


def _words(length: int = LENGTH) -> Any:
    return torch.randint(END + 1, WORDS, (ROWS, length)).masked_fill(padding_mask(length) == 0, -100)


def language() -> Inputs:
    return _tokens() | {"labels": _words()}


def translation() -> Inputs:
    return _tokens() | {"labels": _words(7)}


def sentence_class() -> Inputs:
    return _tokens() | {"labels": classes()}


def token_classes() -> Inputs:
    return _tokens() | {"labels": classes(LENGTH).masked_fill(padding_mask(LENGTH) == 0, -100)}


def answer_span() -> Inputs:
    return _tokens() | {"start_positions": classes(), "end_positions": classes() + 1}


def image_class() -> Inputs:
    return {"pixel_values": images(32), "labels": classes()}


def pixel_classes() -> Inputs:
    return {"pixel_values": images(64), "labels": classes(64, 64)}


def captions() -> Inputs:
    return _tokens() | {"pixel_values": images(32), "return_loss": True}


def transcript() -> Inputs:
    features = torch.randn(ROWS, 10, 24)
    return {"input_features": features, "attention_mask": padding_mask(24), "labels": _words(7)}


def frames_transcript() -> Inputs:
    return transcript() | {"input_features": torch.randn(ROWS, 24, 10)}


def sound_class() -> Inputs:
    return {"input_values": torch.randn(ROWS, 400), "attention_mask": padding_mask(400), "labels": classes()}


def spectrogram_class() -> Inputs:
    return {"input_values": torch.randn(ROWS, 36, 26), "labels": classes()}


def _make(name: str, inputs: Callable[[], Inputs], **given: Any) -> tuple[Any, Inputs]:
    import transformers

    transformers.logging.set_verbosity_error()
    kind = getattr(transformers, name)
    defaults = kind.config_class().to_dict()
    sizes = {key: size for key, size in SIZES.items() if key in defaults}
    config = kind.config_class(**({"num_labels": CLASSES} | sizes | given))
    return kind(config), inputs()


def _case(field: str, name: str, inputs: Callable[[], Inputs], **given: Any) -> tuple[str, Case]:
    return name, Case(field, "transformers", functools.partial(_make, name, inputs, **given))


_text, _vision, _speech = (functools.partial(_case, field) for field in ("text", "vision", "speech"))

_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 4}
_TOWERS = {
    "text_config": _TOWER
    | {"vocab_size": WORDS, "pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": END},
    "vision_config": _TOWER | {"image_size": 32, "patch_size": 8},
}
_EXPERTS = {"num_experts": 5, "num_local_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_STAGES = {"depths": [2, 1], "patch_size": 4}
_SWIN = _STAGES | {"embed_dim": 16, "num_heads": [2, 4], "window_size": 4}
_WAVES = {
    "conv_dim": (16, 16),
    "conv_stride": (5, 4),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 4,
}
# These models skip layers at random and draw masks from NumPy. One case shows that; the rest do neither.
_EVERY_LAYER = {"layerdrop": 0.0, "apply_spec_augment": False}

CASES = dict(
    [
        _text("BertForMaskedLM", language),
        _text("RobertaForSequenceClassification", sentence_class),
        _text("DistilBertForQuestionAnswering", answer_span, num_labels=2),
        _text("AlbertForMaskedLM", language, num_hidden_layers=2),
        _text("ElectraForTokenClassification", token_classes),
        _text("DebertaV2ForSequenceClassification", sentence_class),
        _text("DebertaV2ForMaskedLM", language, relative_attention=True, pos_att_type=["p2c", "c2p"]),
        _text("MPNetForMaskedLM", language),
        _text("ModernBertForMaskedLM", language, num_hidden_layers=2, local_attention=4),
        _text("ConvBertForMaskedLM", language),
        _text("RoFormerForMaskedLM", language),
        _text("XLNetLMHeadModel", language, d_head=8),
        _text("GPT2LMHeadModel", language),
        _text(
            "GPTNeoForCausalLM",
            language,
            num_layers=2,
            attention_types=[[["global", "local"], 1]],
            window_size=4,
        ),
        _text("GPTNeoXForCausalLM", language),
        _text("GPTJForCausalLM", language, rotary_dim=4),
        _text("GPTBigCodeForCausalLM", language, num_key_value_heads=1),
        _text("OPTForCausalLM", language, word_embed_proj_dim=32),
        _text("BloomForCausalLM", language),
        _text("FalconForCausalLM", language),
        _text("MptForCausalLM", language),
        _text("LlamaForCausalLM", language),
        _text("MistralForSequenceClassification", sentence_class, sliding_window=5),
        _text("Qwen3ForCausalLM", language),
        _text("Gemma2ForCausalLM", language, num_hidden_layers=2, sliding_window=7),
        _text("Phi3ForCausalLM", language),
        _text("CohereForCausalLM", language),
        _text("MixtralForCausalLM", language, **_EXPERTS, output_router_logits=True),
        _text("Qwen2MoeForCausalLM", language, **_EXPERTS, shared_expert_intermediate_size=24),
        _text("Qwen3MoeForCausalLM", language, **_EXPERTS, norm_topk_prob=True),
        _text("OlmoeForCausalLM", language, **_EXPERTS),
        _text("GraniteMoeForCausalLM", language, **_EXPERTS),
        _text("GptOssForCausalLM", language, **_EXPERTS, num_hidden_layers=2, sliding_window=7),
        _text("Glm4MoeForCausalLM", language, **_EXPERTS, n_routed_experts=6, first_k_dense_replace=0),
        _text("PhimoeForCausalLM", language, **_EXPERTS),
        _text("MambaForCausalLM", language, intermediate_size=64, state_size=4),
        _text("T5ForConditionalGeneration", translation, decoder_start_token_id=PAD),
        _text("BartForConditionalGeneration", translation),
        _text("MBartForConditionalGeneration", translation),
        _text("PegasusForConditionalGeneration", translation),
        _vision("ViTForImageClassification", image_class),
        _vision("BeitForImageClassification", image_class),
        _vision("Dinov2ForImageClassification", image_class),
        _vision("SwinForImageClassification", image_class, **_SWIN),
        _vision("Swinv2ForImageClassification", image_class, **_SWIN),
        _vision(
            "ConvNextV2ForImageClassification", image_class, num_stages=2, hidden_sizes=[8, 16], **_STAGES
        ),
        _vision(
            "SegformerForSemanticSegmentation",
            pixel_classes,
            depths=[1, 1, 1, 1],
            hidden_sizes=[8, 8, 16, 16],
            num_attention_heads=[1, 2, 2, 4],
            decoder_hidden_size=16,
        ),
        _vision("CLIPModel", captions, projection_dim=16, **_TOWERS),
        _vision("SiglipModel", captions, **_TOWERS),
        _speech("WhisperForConditionalGeneration", transcript, num_mel_bins=10, max_source_positions=12),
        _speech(
            "Speech2TextForConditionalGeneration",
            frames_transcript,
            input_feat_per_channel=10,
            conv_channels=16,
        ),
        _speech(
            "ASTForAudioClassification", spectrogram_class, patch_size=16, max_length=36, num_mel_bins=26
        ),
        _speech("Wav2Vec2ForSequenceClassification", sound_class, **_WAVES),
        _speech("HubertForSequenceClassification", sound_class, **_WAVES, **_EVERY_LAYER),
        _speech("WavLMForSequenceClassification", sound_class, **_WAVES, **_EVERY_LAYER),
        _speech("Wav2Vec2ConformerForSequenceClassification", sound_class, **_WAVES, **_EVERY_LAYER),
    ]
)

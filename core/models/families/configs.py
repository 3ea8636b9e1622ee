"""The config that each family is traced under: its default, with what that lacks to build a model."""

import copy
from typing import Any

from transformers import PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING


def section(model_type: str, **values: Any) -> dict[str, Any]:
    return {"model_type": model_type, **values}


HEAD = {"head_dim": 128}
# A backbone of timm's would need timm. Which one it is makes no difference to the model around it.
BACKBONE = {"backbone_config": section("resnet", out_features=["stage4"]), "use_timm_backbone": False}
SERIES = {"prediction_length": 8}

NEEDS: dict[str, dict[str, Any]] = {
    "autoformer": SERIES,
    "chameleon": {"vocabulary_map": {"<image>": 0}},
    "conditional_detr": BACKBONE,
    "dab-detr": BACKBONE,
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "deformable_detr": BACKBONE,
    "detr": BACKBONE,
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": 0}},
    "encoder-decoder": {"encoder": section("bert"), "decoder": section("bert")},
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "hunyuan_v1_dense": HEAD,
    "hunyuan_v1_moe": HEAD,
    "hunyuan_vl": {"text_config": HEAD},
    "hunyuan_vl_text": HEAD,
    "informer": SERIES,
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "ministral": HEAD,
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_omni_moe": {"talker_config": {"text_config": {"shared_expert_intermediate_size": 768}}},
    "speech-encoder-decoder": {"encoder": section("wav2vec2"), "decoder": section("bert")},
    "table-transformer": BACKBONE,
    "time_series_transformer": SERIES,
    "vision-encoder-decoder": {"encoder": section("vit"), "decoder": section("bert")},
    "vision-text-dual-encoder": {"vision_config": section("vit"), "text_config": section("bert")},
    "wav2vec2-bert": {"vocab_size": 32},
    "wav2vec2-conformer": {"vocab_size": 32},
}


def config_of(model_type: str) -> PreTrainedConfig:
    return CONFIG_MAPPING[model_type](**copy.deepcopy(NEEDS.get(model_type, {})))

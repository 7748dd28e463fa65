"""A small random build of any family in transformers, made by shrinking its default configuration."""

import transformers

from tests.text import tiny

_SIZES = {
    1: "n_group topk_group num_decoder_layers depth num_experts_per_tok first_k_dense_replace n_mamba_heads",
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_self_attends_per_block
        num_attention_heads num_key_value_heads num_kv_heads num_heads n_head n_heads num_query_groups
        encoder_attention_heads decoder_attention_heads num_self_attention_heads num_cross_attention_heads
        linear_num_key_heads linear_num_value_heads index_n_heads indexer_n_heads""",
    4: "num_experts num_local_experts n_routed_experts mamba_dt_rank mamba_d_state num_latents adapter_rank",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim kv_lora_rank q_lora_rank hc_lowrank chunk_size
        entity_vocab_size entity_emb_size pronunciation_embed_dim shape_embed_dim xpath_unit_hidden_size""",
    16: """head_dim d_head d_kv kv_channels v_head_dim qk_head_dim attention_head_size index_head_dim indexer_head_dim
        linear_key_head_dim linear_value_head_dim attention_window intra_bottleneck_size true_hidden_size""",
    32: """hidden_size d_model n_embd dim emb_dim d_latents embedding_size input_embedding_size output_embedding_size
        word_embed_proj_dim pooler_hidden_size prediction_head_size cross_attention_hidden_size out_hidden_size
        intermediate_size moe_intermediate_size shared_expert_intermediate_size hidden_dim d_ff dff d_inner ffn_dim
        encoder_ffn_dim decoder_ffn_dim ffn_hidden_size feed_forward_size image_size""",
    64: "max_position_embeddings original_max_position_embeddings n_positions num_hash_buckets",
    len(tiny.WORDS): "vocab_size",
}
SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_IDS = tiny.IDS | {"cls_token_id": 2, "sep_token_id": 3, "decoder_start_token_id": 2}
_BY_LAYER = ("layer_types", "mlp_layer_types", "layers_block_type", "no_rope_layers", "attn_layers")
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
OTHER = {
    **{family: {"head_dim": 8} for family in ("axk1", "deepseek_v3")},
    **{family: {"head_dim": 16} for family in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 2, 4]}}},
    "deepseek_v2": {"num_experts_per_tok": 1, "head_dim": 8},
    "esm": {"vocab_size": len(tiny.WORDS)},
    "funnel": {"block_sizes": [1, 2], "block_repeats": [1, 1], "pad_token_id": None},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8, "input_size": 32},
    "lilt": {"hidden_size": 24},
    "nemotron": {"num_key_value_heads": 2},
    "phimoe": {"num_experts_per_tok": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "t5": {"decoder_start_token_id": 0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
}


def _shrunk(config):
    values = config.to_dict()
    small = {key: size for key, size in SMALL.items() if values.get(key) is not None}
    small |= {key: (list(dict.fromkeys(values[key])) * 2)[:2] for key in _BY_LAYER if values.get(key)}
    small |= {key: _shrunk(part) for key in config.sub_configs if (part := getattr(config, key, None))}
    small |= {key: i for key, i in _IDS.items() if key in values}
    return small | OTHER.get(config.model_type, {})


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **_shrunk(transformers.AutoConfig.for_model(family)) | changes)


def build(family, **changes):
    return transformers.AutoModelForSequenceClassification.from_config(config_of(family, **changes))


def tokenizer():
    """It ends each text with the end token, which encoder-decoders score."""
    made = tiny.tokenizer(is_encoder=True)
    made.model_input_names = made.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    return made

# What each of these families changes in tiny.CONFIG, in its published spelling. `class` is its architecture.
# An entry here brings a family into the oracle, invariance, export, backend and rank tests.
gemma2: {class: Gemma2, sliding_window: 21, query_pre_attn_scalar: 27, attn_logit_softcapping: 2.0, final_logit_softcapping: 3.0}
gemma4_text:
  {class: Gemma4, num_hidden_layers: 4, layer_types: [sliding_attention, full_attention, sliding_attention, full_attention],
   sliding_window: 21, global_head_dim: 24, num_kv_shared_layers: 2, use_double_wide_mlp: true, final_logit_softcapping: 3.0,
   hidden_size_per_layer_input: 11, vocab_size_per_layer_input: 301, attention_k_eq_v: true, num_global_key_value_heads: 1,
   enable_moe_block: true, num_experts: 6, top_k_experts: 2, moe_intermediate_size: 19}
gpt_oss: {class: GptOss, sliding_window: 21, num_local_experts: 6, num_experts_per_tok: 2, intermediate_size: 37, swiglu_limit: 1.5}
phi3:
  {class: Phi3, head_dim: null, hidden_size: 72, partial_rotary_factor: 0.5, sliding_window: 37, pad_token_id: 0,
   original_max_position_embeddings: 32, rope_scaling: {type: longrope, short_factor: [1, 1.2, 1.5], long_factor: [1.5, 3, 9]}}
granite:
  {class: Granite, mlp_bias: true, attention_bias: true, embedding_multiplier: 3.0, residual_multiplier: 0.6,
   attention_multiplier: 0.15, logits_scaling: 2.0}
smollm3: {class: SmolLM3, no_rope_layers: [1, 0], use_sliding_window: true, sliding_window: 21, pad_token_id: 0}
ministral3:
  {class: Ministral3, rope_parameters: {rope_type: yarn, rope_theta: 1000.0, factor: 16.0, original_max_position_embeddings: 32,
   mscale: 1.0, mscale_all_dim: 1.0, llama_4_scaling_beta: 0.3}}
glm4_moe:
  {class: Glm4Moe, attention_bias: true, use_qk_norm: true, n_routed_experts: 6, num_experts_per_tok: 2, moe_intermediate_size: 19}
minimax_m2: {class: MiniMaxM2, rotary_dim: 10, num_local_experts: 6, num_experts_per_tok: 2, intermediate_size: 37}
gpt2: {architectures: [GPT2LMHeadModel], head_dim: null, n_embd: 78, n_layer: 2, n_head: 6, n_inner: 101, n_positions: 512}
qwen3_5_moe_text: &gated_delta_net
  {class: Qwen3_5Moe, full_attention_interval: 2, partial_rotary_factor: 0.3, linear_num_key_heads: 2, linear_num_value_heads: 6,
   linear_key_head_dim: 21, linear_value_head_dim: 11, num_experts: 6, num_experts_per_tok: 2, moe_intermediate_size: 19,
   shared_expert_intermediate_size: 70}
qwen3_next: {<<: *gated_delta_net, class: Qwen3Next, mlp_only_layers: [1]}
lfm2: {class: Lfm2, num_hidden_layers: 3, full_attn_idxs: [1], block_ff_dim: 140, block_multiple_of: 17, conv_bias: true}
granitemoehybrid:
  {class: GraniteMoeHybrid, layer_types: [mamba, attention], position_embedding_type: nope, mamba_n_heads: 4, mamba_n_groups: 2,
   mamba_d_state: 21, mamba_chunk_size: 32, mamba_proj_bias: true, num_local_experts: 6, num_experts_per_tok: 2,
   intermediate_size: 37, shared_intermediate_size: 70, embedding_multiplier: 3.0, residual_multiplier: 0.6,
   attention_multiplier: 0.15, logits_scaling: 2.0}
nemotron_h:
  {class: NemotronH, num_hidden_layers: 5, hybrid_override_pattern: "M*-ME", mamba_num_heads: 6, mamba_head_dim: 13, n_groups: 2,
   ssm_state_size: 21, chunk_size: 32, n_routed_experts: 6, num_experts_per_tok: 2, moe_intermediate_size: 19,
   moe_shared_expert_intermediate_size: 70, moe_latent_size: 45, routed_scaling_factor: 1.5}
kimi_linear:
  {<<: &latent {num_key_value_heads: 6, head_dim: null, q_lora_rank: 29, kv_lora_rank: 35, qk_nope_head_dim: 11,
                qk_rope_head_dim: 6, v_head_dim: 9},
   class: KimiLinear, q_lora_rank: null, model_max_length: 512, pad_token_id: 0, num_experts: 6, num_experts_per_token: 2,
   moe_intermediate_size: 19, routed_scaling_factor: 1.2,
   linear_attn_config: {kda_layers: [1], full_attn_layers: [2], num_heads: 4, head_dim: 21, short_conv_kernel_size: 3}}
deepseek_v32: &sparse
  {<<: *latent, class: DeepseekV32, index_topk: 100, index_n_heads: 32, index_head_dim: 14, first_k_dense_replace: 1,
   n_routed_experts: 12, n_group: 4, topk_group: 2, num_experts_per_tok: 3, moe_intermediate_size: 19, routed_scaling_factor: 1.2,
   rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 128, mscale: 1.0, mscale_all_dim: 1.0}}
glm_moe_dsa: {<<: *sparse, class: GlmMoeDsa, num_hidden_layers: 3, index_topk_pattern: FSF, rope_scaling: null}
longcat_flash:
  {<<: *latent, class: LongcatFlash, num_layers: 2, num_hidden_layers: 4, head_dim: 6, q_lora_rank: 61, kv_lora_rank: 55,
   ffn_hidden_size: 101, n_routed_experts: 6, zero_expert_num: 3, moe_topk: 3, expert_ffn_hidden_size: 19, routed_scaling_factor: 1.5}
hy_v3: {class: HYV3, num_experts: 6, num_experts_per_tok: 2, num_shared_experts: 2, moe_intermediate_size: 19, mlp_bias: true}
step3p5:
  {class: Step3p5, layer_types: [full_attention, sliding_attention], sliding_window: 21, rope_theta: [5000.0, 100.0],
   attention_other_setting: {num_attention_heads: 8}, partial_rotary_factors: [0.5, 1.0], moe_layers_enum: "1", moe_num_experts: 6,
   moe_top_k: 2, moe_intermediate_size: 19, share_expert_dim: 70, moe_router_scaling_factor: 1.5, swiglu_limits: [0, 1.0],
   swiglu_limits_shared: [0, 1.5], rope_scaling: {rope_type: llama3, factor: 2.0, original_max_position_embeddings: 64,
   low_freq_factor: 1.0, high_freq_factor: 4.0}}
deepseek_v4:
  {class: DeepseekV4, num_hidden_layers: 3, compress_ratios: [0, 128, 4, 0], compress_rate_hca: 24, num_hash_layers: 1,
   num_key_value_heads: 1, qk_rope_head_dim: 6, q_lora_rank: 29, o_groups: 2, o_lora_rank: 35, sliding_window: 21, hc_mult: 3,
   index_topk: 25, index_n_heads: 32, index_head_dim: 14, n_routed_experts: 6, num_experts_per_tok: 2, intermediate_size: 19,
   moe_intermediate_size: 19, swiglu_limit: 1.5, compress_rope_theta: 500.0,
   rope_scaling: {type: yarn, factor: 4.0, original_max_position_embeddings: 128}}

# Whole recipes, with the mixes of parallel modes that cann-recipes-infer's have, and one with a pipeline.
sparse attention with a spread prompt:
  model_config: {model_name: deepseek_v3_2, next_n: 2}
  parallel_config: {world_size: 32, cp_size: 32, o_proj_tp_size: 16, dense_tp_size: 8, embed_tp_size: 32, lmhead_tp_size: 32}
compressed attention with a spread prompt:
  model_config: {model_name: deepseek_v4, next_n: 1, custom_params: {enable_limit_core: true}}
  parallel_config: {world_size: 64, cp_size: 64, lmhead_tp_size: 4}
shared indexers with two groups for prompts:
  model_name: GLM-5
  world_size: 16
  model_config: {next_n: 1}
  parallel_config: {cp_size: 8, oproj_tp_size: 4, embed_tp_size: 16, lmhead_tp_size: 16}
shortcut experts with a spread cache:
  model_name: longcat_flash
  world_size: 16
  parallel_config: {kvp_size: 8, o_proj_tp_size: 8, dense_tp_size: 8}
shortcut experts apart from attention:
  model_name: longcat_flash
  world_size: 64
  model_config: {enable_afd: true, next_n: 2}
  parallel_config: {o_proj_tp_size: 8, dense_tp_size: 8, lmhead_tp_size: 32}
latent attention with a split output:
  model_config: {model_name: deepseek_r1, next_n: 1, custom_params: {micro_batch_mode: 1}}
  parallel_config: {world_size: 128, o_proj_tp_size: 8, dense_tp_size: 8, embed_tp_size: 16, lmhead_tp_size: 16}
grouped attention in two stages:
  model_config: {model_name: qwen3_moe}
  parallel_config: {world_size: 16, pp_size: 2, attn_tp_size: 4, lmhead_tp_size: 8}

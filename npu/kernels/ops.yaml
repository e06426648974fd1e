# The CPU kernels. From each entry, codegen writes a C++ struct of arguments, a row of the replay table and a Python
# function that checks a call. To add a kernel, add an entry here and define `void Name(const NameArgs&, Team&)`.
#
# An argument is int, float, bool, an enum, or a contiguous tensor, `[mut ]ELEMENT[SIZE, ...][?]`:
#   ELEMENT  f32, f64, i32, i8, u8, or floats (float32, bfloat16 or float16, told apart at run time)
#   SIZE     a number, a constant, or a name. A name must mean one size throughout a call; the kernel receives it.
#   ?        it may be None
# `require` lists Python conditions on the sizes and scalars.
#
# A recorded call never changes, so what varies between steps is read from memory: `rows` says how many of a buffer's
# `capacity` rows are in use.

constants:
  PANEL: 16 # Outputs that are stored and computed side by side.
  BLOCK_PANELS: 2 # A matrix holds a multiple of this many panels.
  PAGE_SIZE: 16 # Tokens in a page of the cache. A page of keys is one panel.
  GROUP: 64 # Inputs that share a rotation and, in int8, a scale.
  BAND_ROWS: 192 # The most rows that meet an expert's weights in one task.
  INPUT_GROUP_BYTES: 84 # sizeof(InputGroup)
  WEIGHT_GROUP_BYTES: 1056 # sizeof(WeightGroup)
  HALF: 32 # Values of a group that share an int4 scale, and the bytes of a group's int4 values.
  INT4_GROUP_BYTES: 544 # sizeof(Int4Group)
  BLOCK: 32 # Weights of a row that other programs' formats store together.
  INPUT_BLOCKS_BYTES: 272 # Of the InputBlocks that a group of inputs makes: two of bytes, and two of shorts.
  RANK_STEP: 4 # An adapter's rank is padded to a multiple of this.
  MOST_HEAD_DIM: 512 # Kernels keep a head's values on the stack.
  MOST_KEY_DIM: 1024 # And its keys.
  MOST_TAPS: 16 # And a convolution's inputs.
  MOST_STREAMS: 8 # And the mixes of a hyper-connection.
  SAMPLED_AT_ONCE: 4096 # Logits of a row in one task.
  CHANNEL_BYTES: 1052672 # sizeof(Channel)
  TRANSFER_BYTES: 32 # sizeof(Transfer)

enums:
  # What becomes of a product. For the gated two, each panel holds 8 gate rows and then their 8 up rows.
  Epilogue: [STORE, ADD, SILU_GATED, GELU_GATED]
  # As weights/formats/blocks.py names them. It has their sizes too, from which backends/cpu/packing.py makes the tensors.
  BlockFormat: [Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, W4_G32, W4_G128, W8_G64]
  # As `Activation` of backends/operands.py names them.
  Activation: [GELU_ERF, GELU_TANH, RELU2, SWIGLU_CLAMPED, SWIGLU_CLAMPED_AFTER, SWIGLU_OAI]
  PoolingMode: [CLS, MEAN, MAX]
  # Why a rank has stopped waiting for another.
  Failure: [NONE, LOST, TIMED_OUT, OUT_OF_STEP]

ops:
  - name: gather_rows
    doc: Copies the rows that `indices` names, times `scale`, as float32.
    args:
      rows: i32[1]
      indices: i32[capacity]
      table: floats[entries, width]
      scale: float
      out: mut f32[capacity, width]

  - name: pool
    doc: One row for each sequence `s`, from the rows from `bounds[s]` to `bounds[s + 1]`. CLS takes the first.
    args:
      sequences: i32[1]
      bounds: i32[most_bounds]
      x: f32[capacity, width]
      mode: PoolingMode
      out: mut f32[capacity, width]

  - name: gather_int8
    doc: As gather_rows, from a matrix of pack_int8, with the rotation undone.
    args:
      rows: i32[1]
      indices: i32[capacity]
      table: u8[panels, groups, WEIGHT_GROUP_BYTES]
      signs: f32[GROUP]
      scale: float
      out: mut f32[capacity, width]
    require:
      - groups == -(-width // GROUP)

  - name: rms_norm
    doc: Divides each row by its root mean square, and multiplies it by `weight`. With `add`, adds that to `out`.
    args:
      rows: i32[1]
      x: f32[capacity, width]
      weight: f32[width]
      eps: float
      add: bool
      out: mut f32[capacity, width]

  - name: gate
    doc: Multiplies `x` by the sigmoid or the SiLU of `gates`. With `norm`, each head of `x` is normed first.
    args:
      rows: i32[1]
      x: f32[capacity, heads, dim]
      gates: f32[capacity, heads, dim]
      silu: bool
      norm: f32[dim]?
      eps: float
      out: mut f32[capacity, heads, dim]

  - name: layer_norm
    doc: Brings each row to a mean of 0 and a variance of 1, multiplies it by `weight`, and adds `bias`.
    args:
      rows: i32[1]
      x: f32[capacity, width]
      weight: f32[width]
      bias: f32[width]
      eps: float
      out: mut f32[capacity, width]

  - name: norm_groups
    doc: As rms_norm, in place, on consecutive groups of values from `start` on.
    args:
      rows: i32[1]
      weight: f32[groups, size]
      eps: float
      start: int
      x: mut f32[capacity, width]
    require:
      - 0 <= start <= width - groups * size

  - name: activate
    doc: Applies an activation. A SwiGLU reads the first half of a row as gates for the second.
    args:
      rows: i32[1]
      x: f32[capacity, inputs]
      activation: Activation
      limit: float
      alpha: float
      out: mut f32[capacity, width]
    require:
      - inputs == width * (2 if activation.name.startswith("SWIGLU") else 1)

  - name: multiply
    doc: Multiplies each head by its factor or, with `sigmoid`, by the sigmoid of that plus its bias.
    args:
      rows: i32[1]
      x: f32[capacity, heads, dim]
      factors: f32[capacity, heads]
      sigmoid: bool
      bias: f32[heads]?
      out: mut f32[capacity, heads, dim]

  - name: scale
    doc: Multiplies by `factor`. With `add`, adds that to `out`.
    args:
      rows: i32[1]
      x: f32[capacity, width]
      factor: float
      add: bool
      out: mut f32[capacity, width]

  - name: columns
    doc: Copies each row from `start` on. Past its end, it begins again.
    args:
      rows: i32[1]
      x: f32[capacity, inputs]
      start: int
      out: mut f32[capacity, width]
    require:
      - start >= 0

  - name: read_streams
    doc: Sums a row's streams, each times the sigmoid of its mix, plus `eps`.
    args:
      rows: i32[1]
      x: f32[capacity, streams, width]
      mixes: f32[capacity, count]
      scales: f32[count]
      biases: f32[count]
      eps: float
      out: mut f32[capacity, width]
    require:
      - streams <= count and streams <= MOST_STREAMS

  - name: write_streams
    doc: Stirs a row's streams by a matrix whose rows and columns sum to 1, and adds a share of `update` to each.
    args:
      rows: i32[1]
      x: f32[capacity, streams, width]
      mixes: f32[capacity, count]
      scales: f32[count]
      biases: f32[count]
      eps: float
      iterations: int
      update: f32[capacity, width]
      out: mut f32[capacity, streams, width]
    require:
      - count == streams * (2 + streams) and streams <= MOST_STREAMS

  - name: soft_cap
    doc: Turns each value into `cap * tanh(value / cap)`.
    args:
      rows: i32[1]
      cap: float
      x: mut f32[capacity, width]

  - name: pack_float
    doc: Lays rows into panels, from `first_row` on. With `interleave`, every 8 rows skip the 8 that follow.
    args:
      source: floats[count, width]
      first_row: int
      interleave: bool
      out: mut floats[panels, width, PANEL]
    require:
      - source.dtype == out.dtype
      - 0 <= first_row <= PANEL // 2 if interleave else 0 <= first_row
      - (2 * count if interleave else first_row + count) <= panels * PANEL

  - name: quantize_weights
    doc: Rotates and quantises rows, as a checkpoint stores them.
    args:
      source: floats[count, width]
      signs: f32[GROUP]
      values: mut i8[count, groups, GROUP]
      scales: mut floats[count, groups]
    require:
      - groups == -(-width // GROUP) and scales.dtype == torch.bfloat16

  - name: pack_int8
    doc: Places rows from quantize_weights as pack_float does.
    args:
      values: i8[count, groups, GROUP]
      scales: floats[count, groups]
      first_row: int
      interleave: bool
      out: mut u8[panels, groups, WEIGHT_GROUP_BYTES]
    require:
      - scales.dtype == torch.bfloat16
      - 0 <= first_row <= PANEL // 2 if interleave else 0 <= first_row
      - (2 * count if interleave else first_row + count) <= panels * PANEL

  - name: quantize_and_pack
    doc: quantize_weights and pack_int8 in one pass.
    args:
      source: floats[count, width]
      signs: f32[GROUP]
      first_row: int
      interleave: bool
      out: mut u8[panels, groups, WEIGHT_GROUP_BYTES]
    require:
      - groups == -(-width // GROUP)
      - 0 <= first_row <= PANEL // 2 if interleave else 0 <= first_row
      - (2 * count if interleave else first_row + count) <= panels * PANEL

  - name: round_int4
    doc: Rotates rows and rounds them to int4 with searched scales, as a checkpoint stores them.
    args:
      source: floats[count, width]
      signs: f32[GROUP]
      values: mut u8[count, groups, HALF]
      scales: mut i8[count, groups, 2]
      units: mut f32[count]
    require:
      - groups == -(-width // GROUP)

  - name: fit_int4
    doc: >
      GPTQ on the rotated columns that share a scale. Column k aims at its weight, plus `carried`, plus each earlier
      column j's error times `feedback[k, j]`. Each row takes the scale whose misses, squared and times `importance`,
      add up to least. `errors` are the weights less what stands for them.
    args:
      weights: f32[HALF, count]
      carried: f32[HALF, count]
      feedback: f32[HALF, HALF]
      importance: f32[HALF]
      units: f32[count]
      levels: mut i8[HALF, count]
      scales: mut i8[count]
      errors: mut f32[HALF, count]

  - name: pack_int4
    doc: Places int4 rows as pack_float does.
    args:
      values: u8[count, groups, HALF]
      scales: i8[count, groups, 2]
      units: f32[count]
      first_row: int
      interleave: bool
      out: mut u8[panels, panel_bytes]
    require:
      - panel_bytes == groups * INT4_GROUP_BYTES + 4 * PANEL
      - 0 <= first_row <= PANEL // 2 if interleave else 0 <= first_row
      - (2 * count if interleave else first_row + count) <= panels * PANEL

  - name: quantize
    doc: Rotates and quantises the inputs of linear_int8 or linear_int4. With `norm`, it is first an rms_norm into `normed`.
    args:
      rows: i32[1]
      x: f32[capacity, width]
      norm: f32[width]?
      eps: float
      normed: mut f32[capacity, width]?
      signs: f32[GROUP]
      for_int4: bool
      out: mut u8[capacity, groups, INPUT_GROUP_BYTES]
    require:
      - groups == -(-width // GROUP) and (norm is None) == (normed is None)

  - name: linear_float
    doc: >
      Multiplies rows by a matrix from pack_float, adds the bias and scales the result.
      With `bands` from sort_pairs, each row meets its own expert's matrix, and with `sources` row `r` is `x[sources[r]]`.
    args:
      rows: i32[1]
      x: f32[input_rows, depth]
      weight: floats[matrices, panels, depth, PANEL]
      bias: f32[matrices, panels, PANEL]?
      scale: float
      epilogue: Epilogue
      bands: i32[most_bands, 3]?
      sources: i32[capacity]?
      out: mut f32[capacity, width]
    require:
      - sources is not None or input_rows == capacity
      - panels % BLOCK_PANELS == 0 and (bands is not None or matrices == 1)
      - width * (1 if epilogue in (Epilogue.STORE, Epilogue.ADD) else 2) <= panels * PANEL

  - name: linear_int8
    doc: As linear_float, for rows from quantize and matrices from pack_int8.
    args:
      rows: i32[1]
      x: u8[input_rows, groups, INPUT_GROUP_BYTES]
      weight: u8[matrices, panels, groups, WEIGHT_GROUP_BYTES]
      bias: f32[matrices, panels, PANEL]?
      scale: float
      epilogue: Epilogue
      bands: i32[most_bands, 3]?
      sources: i32[capacity]?
      out: mut f32[capacity, width]
    require:
      - sources is not None or input_rows == capacity
      - panels % BLOCK_PANELS == 0 and (bands is not None or matrices == 1)
      - width * (1 if epilogue in (Epilogue.STORE, Epilogue.ADD) else 2) <= panels * PANEL

  - name: linear_int4
    doc: As linear_float, for rows from quantize and matrices from pack_int4.
    args:
      rows: i32[1]
      x: u8[input_rows, groups, INPUT_GROUP_BYTES]
      weight: u8[matrices, panels, panel_bytes]
      bias: f32[matrices, panels, PANEL]?
      scale: float
      epilogue: Epilogue
      bands: i32[most_bands, 3]?
      sources: i32[capacity]?
      out: mut f32[capacity, width]
    require:
      - sources is not None or input_rows == capacity
      - panel_bytes == groups * INT4_GROUP_BYTES + 4 * PANEL
      - panels % BLOCK_PANELS == 0 and (bands is not None or matrices == 1)
      - width * (1 if epilogue in (Epilogue.STORE, Epilogue.ADD) else 2) <= panels * PANEL

  - name: pack_blocks
    doc: Places rows in another program's format as pack_float does.
    args:
      format: BlockFormat
      source: u8[count, spans, stored_bytes]
      first_row: int
      interleave: bool
      out: mut u8[panels, spans, span_bytes]
    require:
      - 0 <= first_row <= PANEL // 2 if interleave else 0 <= first_row
      - (2 * count if interleave else first_row + count) <= panels * PANEL

  - name: gather_blocks
    doc: As gather_rows, from a matrix of pack_blocks.
    args:
      rows: i32[1]
      indices: i32[capacity]
      format: BlockFormat
      table: u8[panels, spans, span_bytes]
      scale: float
      out: mut f32[capacity, width]
    require:
      - width % (spans * BLOCK) == 0

  - name: quantize_blocks
    doc: As quantize, for linear_blocks, with no rotation. With `order`, column `i` is taken from `order[i]`.
    args:
      rows: i32[1]
      x: f32[capacity, width]
      norm: f32[width]?
      eps: float
      normed: mut f32[capacity, width]?
      order: i32[width]?
      out: mut u8[capacity, groups, INPUT_BLOCKS_BYTES]
    require:
      - groups == -(-width // GROUP) and (norm is None) == (normed is None)

  - name: linear_blocks
    doc: As linear_float, for rows from quantize_blocks and matrices from pack_blocks. It fills `out` from `first_column` on.
    args:
      format: BlockFormat
      first_column: int
      rows: i32[1]
      x: u8[input_rows, groups, INPUT_BLOCKS_BYTES]
      weight: u8[matrices, panels, spans, span_bytes]
      bias: f32[matrices, panels, PANEL]?
      scale: float
      epilogue: Epilogue
      bands: i32[most_bands, 3]?
      sources: i32[capacity]?
      out: mut f32[capacity, width]
    require:
      - sources is not None or input_rows == capacity
      - panels % BLOCK_PANELS == 0 and (bands is not None or matrices == 1)
      - first_column == 0 or 0 < first_column <= width - panels * PANEL

  - name: lora_shrink
    doc: Multiplies each row by the weight of its adapter, numbered from 1. A row whose adapter is 0 is skipped.
    args:
      rows: i32[1]
      adapters: i32[capacity]
      x: f32[capacity, depth]
      weight: floats[count, ranks, depth]
      out: mut f32[capacity, ranks]
    require:
      - ranks % RANK_STEP == 0

  - name: lora_expand
    doc: >
      Adds to `base` the product of rows from lora_shrink and their adapters' weights, and then applies the epilogue.
      `layers` says which stretch of `shrunk` each output meets, and `bounds` has each panel's first and last.
    args:
      rows: i32[1]
      adapters: i32[capacity]
      base: f32[capacity, panels, PANEL]
      shrunk: f32[capacity, ranks]
      weight: floats[count, panels, rank, PANEL]
      layers: f32[panels, PANEL]
      bounds: i32[panels, 2]
      epilogue: Epilogue
      out: mut f32[capacity, width]
    require:
      - rank % RANK_STEP == 0 and ranks % rank == 0 and panels % BLOCK_PANELS == 0

  - name: linear_heads
    doc: Multiplies the first `depth` values of each head by that head's own matrix.
    args:
      rows: i32[1]
      x: f32[capacity, heads, head_dim]
      weight: floats[heads, panels, depth, PANEL]
      out: mut f32[capacity, heads, width]
    require:
      - panels % BLOCK_PANELS == 0 and depth <= head_dim and width <= panels * PANEL

  - name: route
    doc: Chooses each token's experts, and lists them in order.
    args:
      rows: i32[1]
      logits: f32[capacity, experts]
      sigmoid: bool
      choice_bias: f32[experts]?
      groups: int
      kept_groups: int
      normalize: bool
      scale: float
      weights: mut f32[capacity, chosen]
      choices: mut i32[capacity, chosen]
    require:
      - experts <= 4096 and experts % groups == 0 and 0 < chosen <= kept_groups * (experts // groups) <= experts

  - name: route_by_roots
    doc: >
      As route, with scores that are square roots of softplus, and are normalised. With `token_ids`, a token's row of
      `listed` names its experts.
    args:
      rows: i32[1]
      logits: f32[capacity, experts]
      choice_bias: f32[experts]?
      token_ids: i32[tokens, 1]?
      listed: f32[vocabulary, chosen]?
      scale: float
      weights: mut f32[capacity, chosen]
      choices: mut i32[capacity, chosen]
    require:
      - 0 < chosen <= experts <= 4096 and (token_ids is None) == (listed is None) != (choice_bias is None)

  - name: scale_choices
    doc: Multiplies each weight by its expert's scale.
    args:
      rows: i32[1]
      choices: i32[capacity, chosen]
      scales: f32[experts]
      weights: mut f32[capacity, chosen]

  - name: split_zero_experts
    doc: Sums the weights of the experts from `experts` on, and puts a token's lowest expert in their place, with none.
    args:
      rows: i32[1]
      experts: int
      weights: mut f32[capacity, chosen]
      choices: mut i32[capacity, chosen]
      totals: mut f32[capacity, 1]

  - name: sort_pairs
    doc: >
      Sorts the (token, expert) pairs by expert. Pair `p` copies token `sources[p]`, and a token's pairs are
      `slots[token]`. `bands` starts with the count of the rows that follow, each an (expert, first pair, end pair).
    args:
      rows: i32[1]
      choices: i32[capacity, chosen]
      experts: int
      slots: mut i32[capacity, chosen]
      pairs: mut i32[1]
      sources: mut i32[most_pairs]
      bands: mut i32[most_bands, 3]
    require:
      - experts <= 4096 and most_pairs == capacity * chosen and most_bands > experts + most_pairs // BAND_ROWS

  - name: combine
    doc: Sums each token's pairs, times their weights, in expert order. With `add`, adds that to `out`.
    args:
      rows: i32[1]
      x: f32[most_pairs, width]
      weights: f32[capacity, chosen]
      slots: i32[capacity, chosen]
      add: bool
      out: mut f32[capacity, width]

  - name: rope_angles
    doc: The cosines, then the sines, of each position times each frequency, all multiplied by `magnitude`.
    args:
      rows: i32[1]
      positions: i32[capacity]
      frequencies: f32[pairs]
      magnitude: float
      out: mut f32[capacity, 2, pairs]

  - name: rotate
    doc: Turns `2 * pairs` values of each head in place, from `start` on.
    args:
      rows: i32[1]
      angles: f32[capacity, 2, pairs]
      start: int
      interleaved: bool
      inverse: bool
      x: mut f32[capacity, heads, dim]
    require:
      - 0 <= start <= dim - 2 * pairs

  - name: rope_and_cache
    doc: >
      Norms queries and keys if it has the weights, turns their first `2 * pairs` values in place, and caches keys and
      values. A token's page table starts at `page_tables[table_starts[token]]`. formats/pages.h describes a page, whose
      elements have `itemsize` bytes.
    args:
      rows: i32[1]
      positions: i32[capacity]
      table_starts: i32[capacity]
      page_tables: i32[table_entries]
      angles: f32[capacity, 2, pairs]
      query_norm: f32[head_dim]?
      key_norm: f32[head_dim]?
      eps: float
      qkv: mut f32[capacity, all_heads, head_dim]
      itemsize: int
      cache: mut u8[pages, kv_heads, page_bytes]
    require:
      - itemsize in (1, 2, 4) and 2 * pairs <= head_dim <= MOST_HEAD_DIM and all_heads > 2 * kv_heads
      - page_bytes == PAGE_SIZE * (itemsize * (head_dim + head_dim % 2 + head_dim + -head_dim % PANEL) + 8 * (itemsize < 4))

  - name: rope_and_cache_latent
    doc: >
      Norms each token's latent, turns the rotary key that follows it, and caches the two as one key.
      Joins each absorbed query to the turned end of its plain one.
    args:
      rows: i32[1]
      positions: i32[capacity]
      table_starts: i32[capacity]
      page_tables: i32[table_entries]
      angles: f32[capacity, 2, pairs]
      interleaved: bool
      norm: f32[rank]
      eps: float
      queries: f32[capacity, heads, query_dim]
      absorbed: f32[capacity, heads, rank]
      latents: f32[capacity, head_dim]
      joined: mut f32[capacity, heads, head_dim]
      itemsize: int
      cache: mut u8[pages, kv_heads, page_bytes]
    require:
      - itemsize in (2, 4) and kv_heads == 1 and head_dim == rank + 2 * pairs <= MOST_KEY_DIM and query_dim >= 2 * pairs
      - page_bytes == PAGE_SIZE * (itemsize * (head_dim + head_dim % 2) + 8 * (itemsize < 4))

  - name: attend
    doc: >
      Attention of the first `heads` of each token's heads over its sequence's pages, up to the position `last_visible`,
      which in causal attention is the token's own. In a latent cache, each key starts with its value. A `window` or
      `soft_cap` of 0 is none. `partials` is scratch space. `lse` takes the log-sum-exp of each head's scores.
      No page that lies wholly before a window is read.
    args:
      rows: i32[1]
      positions: i32[capacity]
      table_starts: i32[capacity]
      page_tables: i32[table_entries]
      last_visible: i32[capacity]
      queries: f32[capacity, all_heads, head_dim]
      itemsize: int
      cache: u8[pages, kv_heads, page_bytes]
      is_latent: bool
      scale: float
      window: int
      soft_cap: float
      partials: mut f32[partial_floats]
      out: mut f32[capacity, heads, value_dim]
      lse: mut f32[capacity, heads]?
    require:
      - itemsize in (1, 2, 4) and heads <= all_heads and heads % kv_heads == 0
      - value_dim <= head_dim <= MOST_KEY_DIM and value_dim <= MOST_HEAD_DIM
      - page_bytes >= PAGE_SIZE * itemsize * (head_dim + (0 if is_latent else value_dim + -value_dim % PANEL))

  - name: convolve
    doc: >
      Each channel's causal convolution. Sequence `s` has the rows from `bounds[s]` to `bounds[s + 1]`. Its table
      has the slot that it starts from, and then the slot that takes the state after each row; -1 is zeros, or none.
    args:
      sequences: i32[1]
      bounds: i32[most_bounds]
      table_starts: i32[capacity]
      tables: i32[table_entries]
      x: f32[capacity, channels]
      weight: f32[taps, channels]
      bias: f32[channels]?
      silu: bool
      states: mut f32[slots, history, channels]
      out: mut f32[capacity, channels]
    require:
      - history == taps - 1 and taps <= MOST_TAPS

  - name: delta_rule
    doc: >
      Gated DeltaNet's recurrence, on sequences and slots as in convolve. A row of `qkv` has the queries, the keys and
      the values, and a row of `gates` has each head's strength and then its input to the decay.
    args:
      sequences: i32[1]
      bounds: i32[most_bounds]
      table_starts: i32[capacity]
      tables: i32[table_entries]
      qkv: f32[capacity, width]
      gates: f32[capacity, 2, heads]
      decay_rate: f32[heads]
      decay_bias: f32[heads]
      key_heads: int
      states: mut f32[slots, heads, value_dim, key_dim]
      out: mut f32[capacity, heads, value_dim]
    require:
      - width == 2 * key_heads * key_dim + heads * value_dim and heads % key_heads == 0 and key_dim <= MOST_HEAD_DIM

  - name: channel_delta_rule
    doc: As delta_rule, with a decay for each value of a key.
    args:
      sequences: i32[1]
      bounds: i32[most_bounds]
      table_starts: i32[capacity]
      tables: i32[table_entries]
      qkv: f32[capacity, width]
      strengths: f32[capacity, heads]
      decays: f32[capacity, heads, key_dim]
      decay_rate: f32[heads]
      decay_bias: f32[heads, key_dim]
      key_heads: int
      states: mut f32[slots, heads, value_dim, key_dim]
      out: mut f32[capacity, heads, value_dim]
    require:
      - width == 2 * key_heads * key_dim + heads * value_dim and heads % key_heads == 0 and key_dim <= MOST_HEAD_DIM

  - name: selective_scan
    doc: Mamba-2's recurrence, on sequences and slots as in convolve. A row of `xbc` has x, and each group's B and C.
    args:
      sequences: i32[1]
      bounds: i32[most_bounds]
      table_starts: i32[capacity]
      tables: i32[table_entries]
      xbc: f32[capacity, width]
      times: f32[capacity, heads]
      decay_rate: f32[heads]
      decay_bias: f32[heads]
      skip: f32[heads]
      least_time: float
      most_time: float
      groups: int
      states: mut f32[slots, heads, value_dim, key_dim]
      out: mut f32[capacity, heads, value_dim]
    require:
      - width == 2 * groups * key_dim + heads * value_dim and heads % groups == 0 and key_dim <= MOST_HEAD_DIM

  - name: write_tokens
    doc: Caches each token's row. This and the next four follow backends/sparse_defaults.py.
    args:
      rows: i32[1]
      positions: i32[capacity]
      table_starts: i32[capacity]
      page_tables: i32[table_entries]
      x: f32[capacity, width]
      cache: mut floats[all_places, width]
    require:
      - cache.dtype != torch.bfloat16

  - name: write_compressed
    doc: Caches a key for each run of `stride` tokens that a token ends, from the rows of `recent` at its `places`.
    args:
      rows: i32[1]
      positions: i32[capacity]
      table_starts: i32[capacity]
      page_tables: i32[table_entries]
      places: i32[capacity, span]
      recent: floats[recent_places, 2, columns]
      bias: f32[stride, columns]
      norm: f32[width]
      eps: float
      frequencies: f32[pairs]
      magnitude: float
      cache: mut floats[all_places, width]
    require:
      - cache.dtype == recent.dtype != torch.bfloat16 and 2 * pairs <= width <= MOST_KEY_DIM
      - columns in (width, 2 * width) and span == stride * columns // width

  - name: latest_tokens
    doc: The places of the last `count` rows of a cache that has one for each `stride` tokens, in order and then -1.
    args:
      rows: i32[1]
      positions: i32[capacity]
      table_starts: i32[capacity]
      page_tables: i32[table_entries]
      stride: int
      places: mut i32[capacity, count]

  - name: select_tokens
    doc: As latest_tokens, of the rows with the best merits. `candidates` is scratch space.
    args:
      rows: i32[1]
      positions: i32[capacity]
      table_starts: i32[capacity]
      page_tables: i32[table_entries]
      stride: int
      queries: f32[capacity, heads, width]
      weights: f32[capacity, heads]
      cache: floats[all_places, width]
      candidates: mut u8[capacity, count, 8]
      places: mut i32[capacity, count]
    require:
      - cache.dtype != torch.bfloat16 and width <= MOST_KEY_DIM

  - name: attend_selected
    doc: >
      Attention over the keys at `places`, and perhaps those of a second cache. A key starts with its value, and its
      rest meets the last values of a head of `ends`.
    args:
      rows: i32[1]
      queries: f32[capacity, heads, rank]
      ends: f32[capacity, heads, end_dim]?
      places: i32[capacity, count]
      cache: floats[all_places, width]
      more_places: i32[capacity, more_count]?
      more_cache: floats[all_more_places, width]
      scale: float
      sinks: f32[heads]?
      out: mut f32[capacity, heads, rank]
    require:
      - cache.dtype == more_cache.dtype != torch.bfloat16 and rank <= width <= MOST_KEY_DIM
      - width == rank if ends is None else width - rank <= ends.shape[2]

  - name: sample
    doc: >
      Draws a token from each row of logits, or -1 if they are not finite. A row of `draws` is the temperature, top-k,
      top-p, noise and min-p. With a negative temperature, the row is left alone.
    args:
      rows: i32[1]
      logits: f32[capacity, vocabulary]
      draws: f64[capacity, 5]
      scratch: mut f32[capacity, 2, stretches]
      tokens: mut i32[capacity]
    require:
      - stretches == -(-vocabulary // SAMPLED_AT_ONCE)

  - name: first_touch
    doc: Fills `out` from `source` or with zeros. Each thread writes the stretch that it reads in a product.
    args:
      source: u8[bytes]?
      out: mut u8[bytes]

  - name: multiply_bytes
    doc: Each task makes that many int8 products as fast as they can be made, to measure their rate.
    args:
      products: int
      out: mut i32[tasks]

  - name: read_memory
    doc: Sums each block of memory as fast as it can be read, to measure bandwidth.
    args:
      data: i32[blocks, 65536]
      out: mut i32[blocks]

  # The ranks of one machine. ops/channels.h explains the six arguments that these start with.
  - name: exchange
    doc: Sends each member some bytes and receives some from it, at the addresses that its Transfer has.
    args:
      channels: mut u8[members, members, CHANNEL_BYTES]
      index: int
      spin_seconds: float
      patience_seconds: float
      lost: i32[members]
      failure: mut i32[2]
      transfers: u8[members, TRANSFER_BYTES]
    require:
      - 0 <= index < members

  - name: all_reduce
    doc: Adds up the members' rows from the first member to the last. With `add`, adds that sum to `out`.
    args:
      channels: mut u8[members, members, CHANNEL_BYTES]
      index: int
      spin_seconds: float
      patience_seconds: float
      lost: i32[members]
      failure: mut i32[2]
      rows: i32[1]
      x: f32[capacity, width]
      add: bool
      out: mut f32[capacity, width]
    require:
      - 0 <= index < members

  - name: all_gather
    doc: Lays the members' rows side by side. Member `m` has the columns from `bounds[m]` to `bounds[m + 1]`.
    args:
      channels: mut u8[members, members, CHANNEL_BYTES]
      index: int
      spin_seconds: float
      patience_seconds: float
      lost: i32[members]
      failure: mut i32[2]
      rows: i32[1]
      x: f32[capacity, own_width]
      bounds: i32[edges]
      out: mut f32[capacity, width]
    require:
      - 0 <= index < members == edges - 1
      - bounds.diff()[index].item() == own_width and bounds[members].item() == width

# Every op is declared here. After a change, run `python -m codegen`.
# docs/spec.md describes the keys.

- op : scaled_dot_product_attention
  args : (Tensor query, Tensor key, Tensor value, Tensor attn_mask = None, float dropout_p = 0.0,
          bool is_causal = false, bool training = true, str backend = None, float scale = None,
          bool enable_gqa = true, str name = None)
  output : Tensor(out), Tensor(softmax_state), Tensor(seed_offset)
  intermediate : softmax_state, seed_offset
  infer_meta :
    func : paddle.sdpa
    param : [query, key, value, attn_mask, dropout_p, training, scale, enable_gqa]
  kernel :
    lower : lowering.attention.sdpa
    batch_axes : {query : -4, key : -4, value : -4, attn_mask : -4}
    param : [query, key, value, attn_mask, dropout_p, is_causal, scale]
    data_type : query
    head_size : query, value
    growing : {key : 1, value : 1, attn_mask : 3}
    func : &attention
      - {device : cpu, backend : flash, run : cpu.attention.launch.forward, max_head_size : 256}
      - {device : cpu, backend : mem_efficient, run : cpu.attention.launch.forward}
      - {device : cuda, backend : flash, run : cuda.attention.launch.flash_forward,
         dtypes : [float16, bfloat16], max_head_size : 256, min_capability : 80}
      - {device : cuda, backend : mem_efficient, run : cuda.attention.launch.tiled_forward}
      - {device : [cpu, cuda], backend : math, run : math.attention.forward}
  backward : scaled_dot_product_attention_grad
  doc : |
    Compute `dropout(softmax(scale * Q K^T + attn_mask)) V`.

    - `query`: `[batch, query length, heads, head size]`, or the same without `batch`.
    - `key`, `value`: `[batch, key length, key heads, head size]`. Key heads divide the query's
      heads, and must equal them if `enable_gqa` is False. The value's head size may differ.
    - `attn_mask`: broadcasts to `[batch, heads, query length, key length]`. Bool: True keeps.
      Float: added, and `-inf` hides.
    - `dropout_p`: the share of weights dropped while `training`.
    - `is_causal`: query `i` sees keys `j <= i`. It combines with the mask.
    - `backend`: `"flash"`, `"mem_efficient"` or `"math"`; by default the first that takes the call.
    - `scale`: by default `head size ** -0.5`.

    Returns `[batch, query length, heads, value's head size]`. A row that sees no key is zero.
  samples :
    - {query : [2, 37, 2, 16], key : [2, 43, 2, 16], value : [2, 43, 2, 16]}
    - {query : [1, 70, 4, 20], key : [1, 133, 2, 20], value : [1, 133, 2, 9], is_causal : true,
       dropout_p : 0.25}
    - {query : [2, 19, 2, 8], key : [2, 70, 1, 8], value : [2, 70, 1, 8], scale : -0.5,
       attn_mask : {shape : [2, 1, 1, 70], dtype : bool}}
    - {query : [21, 3, 24], key : [67, 3, 24], value : [67, 3, 24], is_causal : true,
       attn_mask : {shape : [21, 67], hidden : 0.3}}
    - {query : [2, 1, 4, 32], key : [2, 150, 2, 32], value : [2, 150, 2, 32],
       attn_mask : {shape : [2, 4, 1, 150], dtype : float32}}
    - {query : [1, 5, 1, 264], key : [1, 9, 1, 264], value : [1, 9, 1, 264], dropout_p : 0.5,
       training : false}
    - {query : [0, 3, 2, 8], key : [0, 4, 2, 8], value : [0, 4, 2, 8]}
    - {query : [1, 0, 2, 8], key : [1, 4, 2, 8], value : [1, 4, 2, 8]}
    - {query : [1, 3, 0, 8], key : [1, 4, 0, 8], value : [1, 4, 0, 8]}
    - {query : [1, 3, 2, 8], key : [1, 0, 2, 8], value : [1, 0, 2, 8]}
    - {query : [1, 3, 2, 0], key : [1, 4, 2, 0], value : [1, 4, 2, 8]}
    - {query : [1, 3, 2, 8], key : [1, 4, 2, 8], value : [1, 4, 2, 0]}
    - {query : [3, 8], key : [3, 8], value : [3, 8], raises : ValueError, match : query must be}
    - {query : [1, 3, 3, 8], key : [1, 3, 2, 8], value : [1, 3, 2, 8], raises : ValueError,
       match : must divide}
    - {query : [0, 3, 2, 8], key : [0, 3, 0, 8], value : [0, 3, 0, 8], raises : ValueError,
       match : must divide}
    - {query : [1, 3, 2, 8], key : [1, 3, 1, 8], value : [1, 3, 1, 8], enable_gqa : false,
       raises : ValueError, match : enable_gqa}
    - {query : [1, 3, 2, 8], key : [1, 4, 2, 8], value : [1, 5, 2, 8], raises : ValueError,
       match : same length}
    - {query : [1, 3, 2, 8], key : {shape : [1, 3, 2, 8], dtype : float64}, value : [1, 3, 2, 8],
       raises : TypeError, match : one dtype}
    - {query : [3, 4, 2, 8], key : [3, 5, 2, 8], value : [3, 5, 2, 8], attn_mask : [3, 4, 5],
       raises : ValueError, match : "attn_mask[:, None]"}
    - {query : [1, 3, 2, 8], key : [1, 3, 2, 8], value : [1, 3, 2, 8], raises : TypeError,
       attn_mask : {shape : [3, 3], dtype : int64, high : 2}, match : astype(bool)}
    - {query : [1, 3, 2, 8], key : [1, 3, 2, 8], value : [1, 3, 2, 8], dropout_p : 1.5,
       raises : ValueError, match : dropout_p}
    - {query : [1, 3, 2, 8], key : [1, 3, 2, 8], value : [1, 3, 2, 8], backend : p2p,
       raises : ValueError, match : backend must be}

- backward_op : scaled_dot_product_attention_grad
  forward : scaled_dot_product_attention
  output : Tensor(query_grad), Tensor(key_grad), Tensor(value_grad), Tensor(attn_mask_grad)
  optional : attn_mask_grad
  infer_meta : {func : gradient.like_inputs}
  kernel : &attention_grad
    func :
      - {device : cpu, backend : [flash, mem_efficient], run : cpu.attention.launch.backward}
      - {device : cuda, backend : flash, run : cuda.attention.launch.flash_backward}
      - {device : cuda, backend : mem_efficient, run : cuda.attention.launch.tiled_backward}
      - {device : [cpu, cuda], backend : math, run : math.attention.backward}

- op : flash_attention
  args : (Tensor query, Tensor key, Tensor value, float dropout = 0.0, bool causal = false,
          bool return_softmax = false, *, IntArray fixed_seed_offset = None, str rng_name = "",
          bool training = true, str name = None, float softmax_scale = None)
  output : Tensor(out), Tensor(softmax), Tensor(softmax_state), Tensor(seed_offset)
  intermediate : softmax_state, seed_offset
  infer_meta :
    func : paddle.flash
    param : [query, key, value, dropout, return_softmax, fixed_seed_offset, rng_name, training,
             softmax_scale]
  kernel :
    lower : lowering.attention.flash
    batch_axes : {query : -4, key : -4, value : -4}
    param : [query, key, value, dropout, causal, softmax_scale]
    head_size : query, value
    growing : {key : 1, value : 1}
    math_only : softmax
    func : *attention
  backward : flash_attention_grad
  doc : |
    Attention with no mask tensor, laid out as in `scaled_dot_product_attention`.

    - `causal`: query `i` sees keys `j <= i`.
    - `return_softmax`: also return the weights after dropout, `[batch, heads, query length,
      key length]`. Only the `math` backend can.
    - `fixed_seed_offset`: `(seed, offset)`, which fixes the dropout mask.
    - `rng_name`: must be empty.

    Returns `(out, weights or None)`.
  samples :
    - {query : [2, 33, 4, 16], key : [2, 65, 2, 16], value : [2, 65, 2, 16], causal : true,
       softmax_scale : 0.4}
    - {query : [1, 9, 2, 8], key : [1, 11, 2, 8], value : [1, 11, 2, 8], dropout : 0.3,
       return_softmax : true, fixed_seed_offset : [7, 3]}
    - {query : [1, 18, 1, 256], key : [1, 20, 1, 256], value : [1, 20, 1, 256]}
    - {query : [1, 0, 2, 8], key : [1, 0, 2, 8], value : [1, 0, 2, 8]}
    - {query : [1, 3, 2, 8], key : [1, 3, 2, 4], value : [1, 3, 2, 8], raises : ValueError,
       match : same head size}
    - {query : [1, 3, 2, 8], key : [1, 3, 2, 8], value : [1, 3, 2, 8], rng_name : local,
       raises : ValueError, match : rng_name}

- backward_op : flash_attention_grad
  forward : flash_attention
  output : &qkv_grads Tensor(query_grad), Tensor(key_grad), Tensor(value_grad)
  infer_meta : {func : gradient.like_inputs}
  kernel : *attention_grad

- op : flash_attn_qkvpacked
  args : (Tensor qkv, float dropout = 0.0, bool causal = false, bool return_softmax = false, *,
          IntArray fixed_seed_offset = None, str rng_name = "", bool training = true,
          str name = None)
  output : Tensor(out), Tensor(softmax), Tensor(softmax_state), Tensor(seed_offset)
  intermediate : softmax_state, seed_offset
  infer_meta :
    func : paddle.qkvpacked
    param : [qkv, dropout, return_softmax, fixed_seed_offset, rng_name, training]
  kernel :
    lower : lowering.attention.qkvpacked
    batch_axes : {qkv : -5}
    param : [qkv, dropout, causal]
    head_size : qkv
    math_only : softmax
    func : *attention
  backward : flash_attn_qkvpacked_grad
  doc : |
    `flash_attention` on one tensor, `[batch, length, group size + 2, key heads, head size]`.

    The last two slots of axis 2 are the key and the value. The others, flattened with axis 3, are
    the query's heads, and query head `h` uses key head `h // group size`.

    Returns `(out, weights or None)`.
  samples :
    - {qkv : [2, 35, 4, 2, 16], causal : true}
    - {qkv : [1, 12, 3, 3, 8], dropout : 0.2}
    - {qkv : [2, 0, 3, 2, 8]}
    - {qkv : [1, 4, 2, 2, 8], raises : ValueError, match : 3 or more slots}

- backward_op : flash_attn_qkvpacked_grad
  forward : flash_attn_qkvpacked
  output : Tensor(qkv_grad)
  infer_meta : {func : gradient.like_inputs}
  kernel : *attention_grad

- op : flash_attn_unpadded
  args : (Tensor query, Tensor key, Tensor value, IntArray cu_seqlens_q, IntArray cu_seqlens_k,
          int max_seqlen_q, int max_seqlen_k, float scale, float dropout = 0.0,
          bool causal = false, bool return_softmax = false, IntArray fixed_seed_offset = None,
          str rng_name = "", bool training = true, str name = None)
  output : Tensor(out), Tensor(softmax), Tensor(softmax_state), Tensor(seed_offset)
  intermediate : softmax_state, seed_offset
  zeroed : out, softmax
  infer_meta :
    func : paddle.unpadded
    param : [query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale,
             dropout, return_softmax, fixed_seed_offset, rng_name, training]
  kernel :
    lower : lowering.attention.unpadded
    batch_axes : {query : -2, key : -2, value : -2}
    param : [query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale,
             dropout, causal]
    head_size : query, value
    math_only : softmax
    func : *attention
  backward : flash_attn_unpadded_grad
  doc : |
    `flash_attention` on sequences packed end to end, `[tokens, heads, head size]`.

    - `cu_seqlens_q`, `cu_seqlens_k`: `[sequences + 1]` prefix sums of the lengths. A sequence may
      be empty, and rows in no sequence come out zero.
    - `max_seqlen_q`, `max_seqlen_k`: at least the longest sequence.
    - `causal`: from the top left of each sequence.

    Returns `(out, weights or None)`, with weights `[sequences, heads, max_seqlen_q, max_seqlen_k]`.
  samples :
    - {query : [110, 4, 16], key : [100, 2, 16], value : [100, 2, 16], scale : 0.3, causal : true,
       cu_seqlens_q : [0, 70, 70, 75, 106], cu_seqlens_k : [0, 66, 69, 69, 97], max_seqlen_q : 70,
       max_seqlen_k : 80, dropout : 0.2}
    - {query : [9, 2, 8], key : [9, 2, 8], value : [9, 2, 8], cu_seqlens_q : [1, 4, 9],
       cu_seqlens_k : [0, 5, 9], max_seqlen_q : 6, max_seqlen_k : 5, scale : 0.5,
       return_softmax : true}
    - {query : [3, 2, 8], key : [3, 2, 8], value : [3, 2, 8], cu_seqlens_q : [0],
       cu_seqlens_k : [0], max_seqlen_q : 3, max_seqlen_k : 3, scale : 1.0}
    - {query : [0, 2, 8], key : [0, 2, 8], value : [0, 2, 8], cu_seqlens_q : [0, 0],
       cu_seqlens_k : [0, 0], max_seqlen_q : 0, max_seqlen_k : 0, scale : 1.0}
    - {query : [6, 2, 8], key : [6, 2, 8], value : [6, 2, 8], cu_seqlens_q : [0, 4, 2],
       cu_seqlens_k : [0, 3, 6], max_seqlen_q : 4, max_seqlen_k : 4, scale : 1.0,
       raises : ValueError, match : cu_seqlens_q}
    - {query : [6, 2, 8], key : [6, 2, 8], value : [6, 2, 8], cu_seqlens_q : [0, 3, 6],
       cu_seqlens_k : [0, 3, 7], max_seqlen_q : 4, max_seqlen_k : 4, scale : 1.0,
       raises : ValueError, match : cu_seqlens_k}

- backward_op : flash_attn_unpadded_grad
  forward : flash_attn_unpadded
  output : *qkv_grads
  zeroed : query_grad, key_grad, value_grad
  infer_meta : {func : gradient.like_inputs}
  kernel : *attention_grad

- op : flash_attn_varlen_qkvpacked
  args : (Tensor qkv, IntArray cu_seqlens_q, IntArray cu_seqlens_k, int max_seqlen_q,
          int max_seqlen_k, float scale, float dropout = 0.0, bool causal = false,
          bool return_softmax = false, IntArray fixed_seed_offset = None, str rng_name = "",
          bool varlen_padded = true, bool training = true, str name = None)
  output : Tensor(out), Tensor(softmax), Tensor(softmax_state), Tensor(seed_offset)
  intermediate : softmax_state, seed_offset
  zeroed : out, softmax
  infer_meta :
    func : paddle.varlen_qkvpacked
    param : [qkv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, dropout,
             return_softmax, fixed_seed_offset, rng_name, training]
  kernel :
    lower : lowering.attention.varlen_qkvpacked
    param : [qkv, varlen_padded, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale,
             dropout, causal]
    head_size : qkv
    math_only : softmax
    func : *attention
  backward : flash_attn_varlen_qkvpacked_grad
  doc : |
    `flash_attn_unpadded` on one tensor, `[tokens, group size + 2, key heads, head size]`.

    With `varlen_padded`, sequence `b` starts at row `b * max_seqlen`, and the prefix sums give only
    its length. Otherwise sequences lie end to end.

    Returns `(out, weights or None)`.
  samples :
    - {qkv : [60, 4, 2, 16], cu_seqlens_q : [0, 20, 20, 27], cu_seqlens_k : [0, 20, 20, 27],
       max_seqlen_q : 20, max_seqlen_k : 20, scale : 0.25, causal : true}
    - {qkv : [30, 3, 2, 8], cu_seqlens_q : [0, 11, 28], cu_seqlens_k : [0, 11, 28],
       max_seqlen_q : 17, max_seqlen_k : 17, scale : 0.25, varlen_padded : false}
    - {qkv : [4, 3, 0, 8], cu_seqlens_q : [0, 4], cu_seqlens_k : [0, 4], max_seqlen_q : 4,
       max_seqlen_k : 4, scale : 1.0}
    - {qkv : [8, 3, 2, 8], cu_seqlens_q : [0, 5, 8], cu_seqlens_k : [0, 5, 8], max_seqlen_q : 4,
       max_seqlen_k : 5, scale : 1.0, raises : ValueError, match : longest sequence}

- backward_op : flash_attn_varlen_qkvpacked_grad
  forward : flash_attn_varlen_qkvpacked
  output : Tensor(qkv_grad)
  zeroed : qkv_grad
  infer_meta : {func : gradient.like_inputs}
  kernel : *attention_grad

- op : memory_efficient_attention
  args : (Tensor query, Tensor key, Tensor value, Tensor attn_bias = None, float p = 0.0,
          float scale = None, bool training = true)
  unpack :
    arg : attn_bias
    func : framework.attn_bias.parts
    into : (bool causal, IntArray q_bounds = None, IntArray k_bounds = None,
            IntArray k_lengths = None, IntArray causal_diagonal = None)
  output : Tensor(out), Tensor(softmax_state), Tensor(seed_offset)
  intermediate : softmax_state, seed_offset
  zeroed : out
  infer_meta :
    func : paddle.memory_efficient
    param : [query, key, value, attn_bias, p, scale, training, q_bounds, k_bounds, k_lengths,
             causal_diagonal]
  kernel :
    lower : lowering.attention.memory_efficient
    batch_axes : {query : -4, key : -4, value : -4, attn_bias : -4}
    param : [query, key, value, attn_bias, p, causal, scale, q_bounds, k_bounds, k_lengths,
             causal_diagonal]
    head_size : query, value
    func : *attention
  backward : memory_efficient_attention_grad
  doc : |
    Attention on `[batch, length, heads, head size]`, with dropout rate `p`.

    `attn_bias` is a mask as in `scaled_dot_product_attention`, or one of these from
    `framework.attn_bias`, none of which is ever built as an array:

    - `LowerTriangularMask()`, and its `.add_bias(tensor)`;
    - `BlockDiagonalMask.from_seqlens(q_seqlen, kv_seqlen)`, and its `.make_causal()`;
    - `BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(q_seqlen, kv_padding, kv_seqlen,
      causal_diagonal)`.
  samples :
    - {query : [2, 17, 2, 16], key : [2, 29, 2, 16], value : [2, 29, 2, 24], p : 0.1,
       attn_bias : [1, 2, 17, 29]}
    - {query : [1, 9, 2, 8], key : [1, 9, 1, 8], value : [1, 9, 1, 8], scale : 0.0}
    - {query : [1, 2, 2, 8], key : [1, 0, 2, 8], value : [1, 0, 2, 8]}
    - {query : [1, 2, 2, 8], key : [2, 2, 2, 8], value : [2, 2, 2, 8], raises : ValueError,
       match : same batch size}

- backward_op : memory_efficient_attention_grad
  forward : memory_efficient_attention
  output : Tensor(query_grad), Tensor(key_grad), Tensor(value_grad), Tensor(attn_bias_grad)
  optional : attn_bias_grad
  zeroed : query_grad, key_grad, value_grad
  infer_meta : {func : gradient.like_inputs}
  kernel : *attention_grad

- op : variable_length_memory_efficient_attention
  args : (Tensor query, Tensor key, Tensor value, IntArray seq_lens, IntArray kv_seq_lens,
          Tensor mask = None, float scale = None, bool causal = false, int pre_cache_length = 0)
  output : Tensor(out), Tensor(softmax_state)
  intermediate : softmax_state
  zeroed : out
  infer_meta :
    func : paddle.variable_length
    param : [query, key, value, seq_lens, kv_seq_lens, mask, scale, pre_cache_length]
  kernel :
    lower : lowering.attention.variable_length
    batch_axes : {query : -4, key : -4, value : -4, mask : -4, seq_lens : -1, kv_seq_lens : -1}
    head_size : query, value
    func : *attention
  backward : variable_length_memory_efficient_attention_grad
  doc : |
    Attention on padded sequences, laid out heads first: `[batch, heads, length, head size]`.

    - `seq_lens`, `kv_seq_lens`: `[batch]` or `[batch, 1]`. Work follows them, not the padding,
      which may hold anything and comes out zero.
    - `mask`: `[batch, 1 or heads, rows, columns]`. If it is larger than the scores, only its
      top-left corner is read.
    - `pre_cache_length`: keys that come before those counted in `kv_seq_lens`. With `causal`,
      query `i` sees keys `j <= i + pre_cache_length`.
  samples :
    - {query : [3, 4, 70, 16], key : [3, 2, 75, 16], value : [3, 2, 75, 12], causal : true,
       seq_lens : [70, 0, 9], kv_seq_lens : [68, 5, 0], pre_cache_length : 7}
    - {query : [2, 2, 13, 8], key : [2, 2, 13, 8], value : [2, 2, 13, 8], seq_lens : [[13], [6]],
       kv_seq_lens : [[0], [11]], mask : {shape : [2, 1, 20, 24], hidden : 0.2}, scale : 0.2}
    - {query : [0, 2, 3, 8], key : [0, 2, 3, 8], value : [0, 2, 3, 8], seq_lens : [],
       kv_seq_lens : []}
    - {query : [1, 0, 3, 8], key : [1, 0, 3, 8], value : [1, 0, 3, 8], seq_lens : [3],
       kv_seq_lens : [3]}
    - {query : [1, 2, 0, 8], key : [1, 2, 3, 8], value : [1, 2, 3, 8], seq_lens : [0],
       kv_seq_lens : [3]}
    - {query : [1, 2, 3, 8], key : [1, 2, 0, 8], value : [1, 2, 0, 8], seq_lens : [3],
       kv_seq_lens : [0]}
    - {query : [1, 2, 3, 0], key : [1, 2, 3, 0], value : [1, 2, 3, 0], seq_lens : [3],
       kv_seq_lens : [3]}
    - {query : [1, 2, 3, 8], key : [1, 0, 3, 8], value : [1, 0, 3, 8], seq_lens : [3],
       kv_seq_lens : [3], raises : ValueError, match : must divide}
    - {query : [0, 2, 3, 8], key : [0, 2, 3, 4], value : [0, 2, 3, 8], seq_lens : [],
       kv_seq_lens : [], raises : ValueError, match : same head size}
    - {query : [1, 2, 3, 8], key : [1, 2, 3, 8], value : [1, 2, 3, 8], seq_lens : [3],
       kv_seq_lens : [3], pre_cache_length : 1, raises : ValueError, match : kv_seq_lens}

- backward_op : variable_length_memory_efficient_attention_grad
  forward : variable_length_memory_efficient_attention
  output : Tensor(query_grad), Tensor(key_grad), Tensor(value_grad), Tensor(mask_grad)
  optional : mask_grad
  zeroed : query_grad, key_grad, value_grad
  infer_meta : {func : gradient.like_inputs}
  kernel : *attention_grad

- op : attention
  args : (Tensor query, Tensor key, Tensor value, *, Tensor mask = None, bool causal = false,
          float scale = None, Window window = None, float softcap = None,
          Tensor alibi_slopes = None, Tensor sinks = None, IntArray kv_lens = None,
          IntArray q_offset = None, IntArray block_table = None, float dropout_p = 0.0,
          bool return_lse = false, IntArray cu_seqlens_q = None, IntArray cu_seqlens_k = None,
          FloatArray k_scale = None, FloatArray v_scale = None)
  output : Tensor(out), Tensor(lse), Tensor(softmax_state), Tensor(seed_offset)
  intermediate : softmax_state, seed_offset
  returned_when : {lse : return_lse}
  zeroed_when : {out : cu_seqlens_q, lse : cu_seqlens_q}
  score : &softcap_and_alibi
    - softcap * tanh(score * (1 / softcap))
    - score - alibi_slopes[h] * abs(i - j)
  infer_meta : {func : attention.attention}
  kernel :
    lower : lowering.attention.variant
    batch_axes : {query : -4, key : -4, value : -4, mask : -4, kv_lens : -1, q_offset : -1}
    head_size : query, value
    growing : {key : 1, value : 1, mask : 3, k_scale : 1, v_scale : 1}
    func : *attention
  backward : attention_grad
  doc : |
    Attention for current models and for serving, on `[batch, length, heads, head size]`.

    Query `i` sits at position `p = i + q_offset`. A score is scaled, capped, biased, then hidden.

    - `key`, `value`: in the query's dtype, or float16, bfloat16, int8 or `float8_e4m3fn`. With an
      8-bit one there are no gradients.
    - `mask`: as in `scaled_dot_product_attention`. Along packed queries, and along packed or paged
      keys, it counts from each sequence's start, and need only span the longest.
    - `causal`: keeps `j <= p`.
    - `window`: `(left, right)` keeps `p - left <= j <= p + right`. None leaves a side open.
    - `softcap`: `c` gives `c * tanh(score / c)`.
    - `alibi_slopes`: `[heads]`; subtracts `slope * abs(p - j)`.
    - `sinks`: `[heads]`; one more logit in the softmax's denominator.
    - `kv_lens`: `[batch]`; keys past it may hold anything.
    - `q_offset`: an integer or `[batch]`. By default the key length minus the query length, so that
      the queries are the newest tokens.
    - `block_table`: `[batch, pages per sequence]`. Key and value are then pools
      `[pages, page size, key heads, head size]`, `kv_lens` is required, and there are no gradients.
      Entries past a length, or wholly behind every query's window, are not read.
    - `return_lse`: return `(out, lse)`, with the natural log-sum-exp as `[batch, heads, length]`.
    - `cu_seqlens_q`: `[batch + 1]` prefix sums. Query and result are then `[tokens, heads,
      head size]`, and `lse` is `[heads, tokens]`. Rows in no sequence come out zero.
    - `cu_seqlens_k`: the same for key and value, in place of `kv_lens`.
    - `k_scale`, `v_scale`: a number, or float32 that broadcasts to `key.shape[:-1]`. An element's
      value is what is stored times its scale. int8 needs them.
  samples :
    - {query : [2, 70, 4, 16], key : [2, 140, 2, 16], value : [2, 140, 2, 16], window : [20, 3],
       sinks : [4], return_lse : true, kv_lens : [140, 51]}
    - {query : [2, 23, 2, 16], key : [2, 67, 2, 16], value : [2, 67, 2, 16], causal : true,
       softcap : 2.0, alibi_slopes : {values : [0.25, 0.0625], dtype : float32},
       q_offset : [44, -3], mask : {shape : [2, 1, 23, 67], hidden : 0.2}, dropout_p : 0.1}
    - {query : [2, 2, 4, 32], key : [9, 7, 1, 32], value : [9, 7, 1, 32], causal : true,
       block_table : [[4, 0, 8, 2], [7, 1, -1, 99]], kv_lens : [26, 13], return_lse : true}
    - {query : [1, 40, 2, 8], key : [5, 16, 2, 8], value : [5, 16, 2, 8], window : [null, 0],
       block_table : [[3, 1, 4, 0, 2]], kv_lens : [77], q_offset : 30}
    - {query : [1, 3, 2, 8], key : [1, 0, 2, 8], value : [1, 0, 2, 8], return_lse : true}
    - {query : [1, 3, 2, 8], key : [2, 4, 2, 8], value : [2, 4, 2, 8], block_table : [[0, 2]],
       kv_lens : [5], raises : ValueError, match : page number}
    - {query : [1, 3, 2, 8], key : [2, 4, 2, 8], value : [2, 4, 2, 8], block_table : [[0, 1]],
       raises : ValueError, match : needs kv_lens}
    - {query : [1, 3, 2, 8], key : [1, 4, 2, 8], value : [1, 4, 2, 8], kv_lens : [5],
       raises : ValueError, match : kv_lens}
    - {query : [1, 3, 2, 8], key : [1, 4, 2, 8], value : [1, 4, 2, 8], softcap : 0.0,
       raises : ValueError, match : softcap}
    - {query : [1, 3, 2, 8], key : [1, 4, 2, 8], value : [1, 4, 2, 8], window : [-1, -1],
       raises : ValueError, match : None for open}
    - {query : [1, 3, 2, 8], key : [1, 4, 2, 8], value : [1, 4, 2, 8], alibi_slopes : [3],
       raises : ValueError, match : alibi_slopes}
    - {query : [44, 4, 16], key : [80, 2, 16], value : [80, 2, 16], causal : true, sinks : [4],
       cu_seqlens_q : [1, 38, 38, 39, 42], cu_seqlens_k : [0, 70, 73, 78, 78], return_lse : true}
    - {query : [6, 4, 16], key : {shape : [5, 4, 2, 16], dtype : int8, high : 100},
       value : {shape : [5, 4, 2, 16], dtype : float8_e4m3fn}, k_scale : 0.01, v_scale : [0.5, 2],
       cu_seqlens_q : [0, 5, 6], block_table : [[4, 0, 2], [3, -1, -1]], kv_lens : [9, 2],
       mask : {shape : [2, 1, 5, 9], dtype : bool}}
    - {query : [1, 3, 2, 8], key : {shape : [1, 4, 2, 8], dtype : int8}, value : [1, 4, 2, 8],
       raises : ValueError, match : needs k_scale}
    - {query : [1, 3, 2, 8], key : [1, 4, 2, 8], value : [1, 4, 2, 8], v_scale : [1, 2, 3],
       raises : ValueError, match : v_scale must broadcast}
    - {query : [3, 2, 8], key : [1, 4, 2, 8], value : [1, 4, 2, 8], cu_seqlens_q : [0, 4],
       raises : ValueError, match : cu_seqlens_q}

- backward_op : attention_grad
  forward : attention
  output : Tensor(query_grad), Tensor(key_grad), Tensor(value_grad), Tensor(mask_grad),
           Tensor(alibi_slopes_grad), Tensor(sinks_grad)
  optional : mask_grad, alibi_slopes_grad, sinks_grad
  zeroed : key_grad, value_grad
  zeroed_when : {query_grad : cu_seqlens_q}
  infer_meta :
    func : gradient.unless_paged
    param : [block_table, query, key, value, mask, alibi_slopes, sinks]
  kernel : *attention_grad

- op : merge_attention
  args : (Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b)
  output : Tensor(out), Tensor(lse)
  infer_meta : {func : attention.merge}
  kernel :
    batch_axes : {out_a : -4, lse_a : -3, out_b : -4, lse_b : -3}
    func :
      - {device : cpu, backend : [flash, mem_efficient], run : cpu.rowwise.merge_launch.forward}
      - {device : [cpu, cuda], run : math.merge.forward}
  backward : merge_attention_grad
  doc : |
    Combine two results of `attention(..., return_lse=True)` for the same queries.

    They may be packed, with `out` as `[tokens, heads, head size]` and `lse` as `[heads, tokens]`.

    Returns `(out, lse)` for the union of both key sets. Give `sinks` to only one of the two calls.
  samples :
    - {out_a : [2, 5, 3, 9], lse_a : {shape : [2, 3, 5], dtype : float32, hidden : 0.3},
       out_b : [2, 5, 3, 9], lse_b : {shape : [2, 3, 5], dtype : float32}}
    - {out_a : [21, 3, 9], lse_a : [3, 21], out_b : [21, 3, 9], lse_b : [3, 21]}
    - {out_a : [2, 0, 3, 8], lse_a : [2, 3, 0], out_b : [2, 0, 3, 8], lse_b : [2, 3, 0]}
    - {out_a : [2, 5, 3, 8], lse_a : [2, 5, 3], out_b : [2, 5, 3, 8], lse_b : [2, 3, 5],
       raises : ValueError, match : lse_a must be}

- backward_op : merge_attention_grad
  forward : merge_attention (Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b)
            -> Tensor(out), Tensor(lse)
  args : (Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor lse, Tensor out_grad,
          Tensor lse_grad)
  output : Tensor(out_a_grad), Tensor(lse_a_grad), Tensor(out_b_grad), Tensor(lse_b_grad)
  infer_meta : {func : gradient.like_inputs}
  kernel :
    func :
      - {device : cpu, backend : [flash, mem_efficient], run : cpu.rowwise.merge_launch.backward}
      - {device : [cpu, cuda], run : math.merge.backward}

- op : write_kv_cache
  args : (Tensor key_cache, Tensor value_cache, Tensor key, Tensor value, IntArray block_table,
          IntArray kv_lens, IntArray new_lens = None, *, IntArray cu_seqlens_q = None,
          FloatArray k_scale = None, FloatArray v_scale = None)
  output : Tensor(key_cache_out), Tensor(value_cache_out)
  inplace : (key_cache -> key_cache_out), (value_cache -> value_cache_out)
  may_write : k_scale, v_scale
  infer_meta : {func : attention.write_cache}
  kernel :
    lower : lowering.cache.write
    func :
      - {device : cpu, backend : [flash, mem_efficient], run : cpu.rowwise.paged_launch.write}
      - {device : cpu, backend : math, run : math.paged.write}
      - {device : cuda, run : cuda.rowwise.paged.write}
  doc : |
    Write each sequence's newest keys and values into a paged cache, in place.

    - `key_cache`, `value_cache`, `block_table`: the pools and table that `attention` reads.
    - `key`, `value`: `[batch, length, key heads, head size]`. The last row is the newest token.
    - `kv_lens`: `[batch]`, the lengths once the tokens are written, as `attention` takes them.
      Rows that would come before position 0 are left padding, and are skipped.
    - `new_lens`: `[batch]`; write only this many of the last rows.
    - `cu_seqlens_q`: `[batch + 1]` prefix sums, for `key` and `value` as `[tokens, key heads,
      head size]`.
    - `k_scale`, `v_scale`: what rows are divided by. An array with the cache's own `shape[:-1]` is
      an output, and gets each new row's scale. Any other is given, and is above 0 and finite.

    Rows are rounded to the nearest value of the cache's dtype, and saturate. `key` and `value` may
    overlap the caches, and are read as they were. Returns the two caches.
  samples :
    - {key_cache : [6, 5, 2, 12], value_cache : [6, 5, 2, 7], key : [2, 8, 2, 12],
       value : [2, 8, 2, 7], block_table : [[5, 0, 3], [2, -1, -1]], kv_lens : [13, 4]}
    - {key_cache : [4, 4, 1, 8], value_cache : [4, 4, 1, 8], key : [2, 3, 1, 8],
       value : [2, 3, 1, 8], block_table : [[3, 0], [2, 1]], kv_lens : [6, 8], new_lens : [1, 3]}
    - {key_cache : [2, 4, 1, 8], value_cache : [2, 4, 1, 8], key : [1, 0, 1, 8],
       value : [1, 0, 1, 8], block_table : [[1]], kv_lens : [2]}
    - {key_cache : [2, 4, 1, 8], value_cache : [2, 4, 1, 8], key : [1, 2, 1, 8],
       value : [1, 2, 1, 8], block_table : [[0, 2]], kv_lens : [5], raises : ValueError,
       match : page number}
    - {key_cache : [4, 4, 2, 8], value_cache : [4, 4, 2, 8], key : [7, 2, 8], value : [7, 2, 8],
       block_table : [[3, 0], [-1, -1], [2, 1]], kv_lens : [6, 0, 8], cu_seqlens_q : [0, 5, 5, 6],
       k_scale : 0.5, v_scale : [2, 4]}
    - {key_cache : [2, 4, 1, 8], value_cache : [2, 4, 1, 8], key : [1, 2, 1, 8], k_scale : 0,
       value : [1, 2, 1, 8], block_table : [[0, 1]], kv_lens : [5], raises : ValueError,
       match : k_scale must be finite}

- op : key_weights
  args : (Tensor query, Tensor key, Tensor lse = None, *, Tensor mask = None, bool causal = false,
          float scale = None, Window window = None, float softcap = None,
          Tensor alibi_slopes = None, Tensor sinks = None, IntArray kv_lens = None,
          IntArray q_offset = None, IntArray block_table = None, IntArray cu_seqlens_q = None,
          IntArray cu_seqlens_k = None, FloatArray k_scale = None)
  output : Tensor(weights)
  zeroed : weights
  score : *softcap_and_alibi
  infer_meta : {func : key_weights.key_weights}
  kernel :
    lower : lowering.key_weights.key_weights
    batch_axes : {query : -4, key : -4, lse : -3, mask : -4, kv_lens : -1, q_offset : -1}
    head_size : query
    func : &key_weights
      - {device : cpu, backend : flash, run : cpu.attention.key_weights_launch.run,
         max_head_size : 256}
      - {device : cpu, backend : mem_efficient, run : cpu.attention.key_weights_launch.run}
      - {device : cuda, backend : flash, run : cuda.attention.launch.flash_key_weights,
         dtypes : [float16, bfloat16], max_head_size : 256, min_capability : 80}
      - {device : cuda, backend : mem_efficient, run : cuda.attention.launch.tiled_key_weights}
      - {device : [cpu, cuda], backend : math, run : math.attention.key_weights}
  doc : |
    Each key's attention weights, summed over the queries of each head, as for cache eviction.

    The keyword arguments are `attention`'s, and mean the same.

    - `lse`: what `attention(..., return_lse=True)` gave. A weight is then `exp(score - lse)`, and
      `sinks` count only through it. Without it, a first pass finds each row's softmax.

    Returns `[batch, heads, key length]` in float32, or float64 for float64. For a paged cache the
    last axis has the positions that `block_table` has room for. With `cu_seqlens_k` it is
    `[heads, key tokens]`. A key that no query sees gets 0. There are no gradients.
  samples :
    - {query : [2, 70, 4, 16], key : [2, 140, 2, 16], window : [20, 3], sinks : [4],
       kv_lens : [140, 51]}
    - {query : [2, 23, 2, 16], key : [2, 67, 2, 16], causal : true, softcap : 2.0,
       alibi_slopes : {values : [0.25, 0.0625], dtype : float32}, q_offset : [44, -3],
       mask : {shape : [2, 1, 23, 67], hidden : 0.2}, lse : {shape : [2, 2, 23], dtype : float32}}
    - {query : [26, 3, 32], key : [9, 7, 1, 32], causal : true, cu_seqlens_q : [0, 1, 25],
       block_table : [[7, 1, -1, 99], [4, 0, 8, 2]], kv_lens : [13, 26]}
    - {query : [9, 2, 8], key : [80, 2, 8], cu_seqlens_q : [0, 4, 4, 9],
       cu_seqlens_k : [0, 70, 73, 79], lse : [2, 9]}
    - {query : [1, 0, 2, 8], key : [1, 4, 2, 8]}
    - {query : [1, 3, 2, 8], key : [1, 0, 2, 8]}
    - {query : [1, 3, 2, 0], key : [1, 4, 2, 0]}
    - {query : [1, 3, 2, 8], key : [1, 4, 2, 8], lse : [1, 3, 2], raises : ValueError,
       match : lse must be}
    - {query : [1, 3, 2, 8], key : [2, 4, 2, 8], block_table : [[0, 2]], kv_lens : [5],
       raises : ValueError, match : page number}

- op : calc_reduced_attention_scores
  args : (Tensor query, Tensor key, Tensor softmax_lse)
  output : Tensor(reduced_scores)
  zeroed : reduced_scores
  infer_meta : {func : key_weights.reduced_scores}
  kernel :
    lower : lowering.key_weights.reduced_scores
    batch_axes : {query : -4, key : -4, softmax_lse : -3}
    head_size : query
    func : *key_weights
  doc : |
    `key_weights` under Paddle's name, with no mask and the scale `head size ** -0.5`.

    `softmax_lse` is `[batch, heads, query length]`. Its last axis may be longer, as Paddle rounds
    it up, and the rest is not read. Returns `[batch, heads, 1, key length]`.
  samples :
    - {query : [2, 37, 4, 16], key : [2, 70, 2, 16],
       softmax_lse : {shape : [2, 4, 128], dtype : float32}}
    - {query : [1, 5, 2, 8], key : [1, 4, 2, 8], softmax_lse : [1, 2, 4], raises : ValueError,
       match : softmax_lse must be}

- op : flashmask_attention
  args : (Tensor query, Tensor key, Tensor value, IntArray startend_row_indices = None, *,
          float dropout = 0.0, bool causal = false, Window window_size = None,
          bool return_softmax_lse = false, bool return_seed_offset = false,
          IntArray fixed_seed_offset = None, str rng_name = "", bool training = true,
          str name = None, float softmax_scale = None, IntArray block_mask = None)
  output : Tensor(out), Tensor(lse), Tensor(softmax_state), Tensor(seed_offset)
  intermediate : softmax_state, seed_offset
  returned_when : {lse : return_softmax_lse, seed_offset : return_seed_offset}
  returns_list : true
  # The lowering gives every layout as `ranges`, the two row ranges that each key is hidden from.
  # `group` and `block_group` are the query heads for each head of their tensor.
  hook_args : (int group, int block_group, int block, IntArray ranges = None)
  keep :
    - not (ranges[0, b, h // group, j] <= i < ranges[1, b, h // group, j]
           or ranges[2, b, h // group, j] <= i < ranges[3, b, h // group, j])
    - block_mask[b, h // block_group, i // block, j // block] != 0
  infer_meta : {func : attention.flashmask}
  kernel :
    lower : lowering.attention.flashmask
    batch_axes : {query : -4, key : -4, value : -4, startend_row_indices : -4, block_mask : -4}
    head_size : query, value
    func : *attention
  backward : flashmask_attention_grad
  doc : |
    `flash_attention` with a mask given as row ranges for each key, in linear memory.

    `startend_row_indices` is `[batch, 1 or key heads or heads, key length, n]`. For each key, its
    entries `a, b, c, d` name the query rows that do not see it:

    - causal, `n = 1`: from `a` on. Causal, `n = 2`: from `a` up to `b`.
    - not causal, `n = 2`: from `a` on, and before `b`.
    - not causal, `n = 4`: from `a` up to `b`, and from `c` up to `d`.

    `window_size`, `w` or `(left, right)`, keeps keys `i - left` to `i + right` instead. `block_mask`
    is `[batch, heads, query blocks, key blocks]` over blocks of 128, and 0 hides a block.

    Returns `out`, or a list of `out` with the log-sum-exp and `(seed, offset)` as requested.
  samples :
    - {query : [1, 140, 2, 8], key : [1, 140, 1, 8], value : [1, 140, 1, 8], causal : true,
       startend_row_indices : {shape : [1, 1, 140, 1], high : 141, sorted : 2},
       return_softmax_lse : true}
    - {query : [2, 30, 4, 8], key : [2, 70, 2, 8], value : [2, 70, 2, 8], dropout : 0.2,
       startend_row_indices : {shape : [2, 2, 70, 4], high : 31, sorted : 3},
       return_seed_offset : true}
    - {query : [1, 70, 2, 8], key : [1, 70, 2, 8], value : [1, 70, 2, 8], window_size : 9}
    - {query : [1, 0, 2, 8], key : [1, 0, 2, 8], value : [1, 0, 2, 8], causal : true,
       startend_row_indices : {shape : [1, 1, 0, 1], high : 1}}
    - {query : [1, 4, 2, 8], key : [1, 4, 2, 8], value : [1, 4, 2, 8], raises : ValueError,
       startend_row_indices : {shape : [1, 1, 4, 1], high : 4}, match : must be 2 or 4}

- backward_op : flashmask_attention_grad
  forward : flashmask_attention
  output : *qkv_grads
  infer_meta : {func : gradient.like_inputs}
  kernel : *attention_grad

- op : sparse_attention
  args : (Tensor query, Tensor key, Tensor value, IntArray sparse_csr_offset,
          IntArray sparse_csr_columns, Tensor key_padding_mask = None, Tensor attn_mask = None,
          str name = None)
  output : Tensor(out), Tensor(softmax_state)
  intermediate : softmax_state
  infer_meta : {func : sparse.attention}
  kernel :
    lower : lowering.sparse.lower
    batch_axes : {query : -4, key : -4, value : -4, sparse_csr_offset : -3,
                  sparse_csr_columns : -3, key_padding_mask : -2}
    func :
      - {device : cpu, backend : [flash, mem_efficient], run : cpu.sparse.launch.forward}
      - {device : cuda, backend : [flash, mem_efficient], run : cuda.sparse.launch.forward}
      - {device : [cpu, cuda], backend : math, run : math.sparse.forward}
  backward : sparse_attention_grad
  doc : |
    Attention over the entries of a CSR pattern, heads first: `[batch, heads, length, head size]`.

    Time and memory follow the stored entries, except on the `math` backend. The scale is
    `head size ** -0.5`. `framework.patterns` builds the two index arrays.

    - `sparse_csr_offset`: `[batch, heads, query length + 1]` row pointers, which start at 0.
    - `sparse_csr_columns`: `[batch, heads, entries]`. A row may be empty, unsorted or of any length,
      and a repeated column counts each time. Columns past the last offset are not read. In both
      arrays, a batch or heads of 1 broadcasts.
    - `key_padding_mask`: `[batch, key length]`. Hidden keys may hold anything.
    - `attn_mask`: `[query length, key length]`.

    Both masks are bool or float, and are not added: 0 hides and a positive value keeps. A negative
    value is refused on the CPU, and gives NaN on the GPU. A row that sees no key is zero.
  samples :
    - {query : [2, 2, 5, 20], key : [2, 2, 9, 20], value : [2, 2, 9, 7],
       sparse_csr_offset : [[[0, 3, 3, 40, 41, 110], [0, 0, 32, 64, 97, 100]]],
       sparse_csr_columns : {shape : [2, 2, 110], high : 9},
       key_padding_mask : {shape : [2, 9], dtype : bool},
       attn_mask : {shape : [5, 9], dtype : bool}}
    - {query : [2, 4, 4, 64], key : [2, 2, 4, 64], value : [2, 2, 4, 64],
       sparse_csr_offset : {values : [[[0, 2, 5, 6, 9]]], dtype : uint8},
       sparse_csr_columns : {values : [[[1, 0, 3, 3, 1, 2, 0, 2, 3, -1, 99]]], dtype : int64},
       key_padding_mask : {values : [[1, 1, 0.5, 0], [0, 2, 1, 1]]}}
    - {query : [1, 1, 2, 136], key : [1, 1, 6, 136], value : [1, 1, 6, 264],
       sparse_csr_offset : [[[0, 4, 7]]], sparse_csr_columns : [[[5, 1, 0, 2, 4, 1, 5]]]}
    - {query : [1, 1, 2, 8], key : [1, 1, 2, 8], value : [1, 1, 2, 8],
       sparse_csr_offset : [[[0, 0, 0]]], sparse_csr_columns : [[[]]]}
    - {query : [0, 1, 2, 8], key : [0, 1, 2, 8], value : [0, 1, 2, 8],
       sparse_csr_offset : [[[0, 1, 2]]], sparse_csr_columns : [[[0, 1]]]}
    - {query : [1, 1, 0, 8], key : [1, 1, 2, 8], value : [1, 1, 2, 8],
       sparse_csr_offset : [[[0]]], sparse_csr_columns : [[[]]]}
    - {query : [1, 1, 2, 8], key : [1, 1, 0, 8], value : [1, 1, 0, 8],
       sparse_csr_offset : [[[0, 0, 0]]], sparse_csr_columns : [[[7]]]}
    - {query : [1, 1, 2, 0], key : [1, 1, 2, 0], value : [1, 1, 2, 8],
       sparse_csr_offset : [[[0, 2, 3]]], sparse_csr_columns : [[[0, 1, 1]]]}
    - {query : [1, 1, 2, 8], key : [1, 1, 2, 8], value : [1, 1, 2, 8], raises : ValueError,
       sparse_csr_offset : [[[0, 1]]], sparse_csr_columns : [[[0, 1]]], match : query length + 1}
    - {query : [1, 1, 2, 8], key : [1, 1, 2, 8], value : [1, 1, 2, 8], raises : ValueError,
       sparse_csr_offset : [[[0, 2, 1]]], sparse_csr_columns : [[[0, 1]]], match : never decrease}
    - {query : [1, 1, 2, 8], key : [1, 1, 2, 8], value : [1, 1, 2, 8], raises : ValueError,
       sparse_csr_offset : [[[0, 1, 3]]], sparse_csr_columns : [[[0, 1]]], match : from 0 to 2}
    - {query : [1, 1, 2, 8], key : [1, 1, 2, 8], value : [1, 1, 2, 8], raises : ValueError,
       sparse_csr_offset : [[[0, 1, 2]]], sparse_csr_columns : [[[0, 2]]],
       match : sparse_csr_columns must be from 0 to 1}
    - {query : [1, 3, 2, 8], key : [1, 3, 2, 8], value : [1, 3, 2, 8], raises : ValueError,
       sparse_csr_offset : [[[0, 1, 2]]], sparse_csr_columns : [[[0, 1], [0, 1]]],
       match : 1 or 3 heads}
    - {query : [1, 1, 2, 8], key : [1, 1, 2, 8], value : [1, 1, 2, 8], raises : TypeError,
       sparse_csr_offset : [[[0, 1, 2]]], sparse_csr_columns : [[[0, 1]]],
       attn_mask : {shape : [2, 2], dtype : int32}, match : astype(bool)}

- backward_op : sparse_attention_grad
  forward : sparse_attention
  output : *qkv_grads
  infer_meta : {func : gradient.like_inputs}
  kernel :
    func :
      - {device : cpu, backend : [flash, mem_efficient], run : cpu.sparse.launch.backward}
      - {device : cuda, backend : [flash, mem_efficient], run : cuda.sparse.launch.backward}
      - {device : [cpu, cuda], backend : math, run : math.sparse.backward}

- op : fused_bias_dropout_residual_layer_norm
  args : (Tensor x, Tensor residual, Tensor bias = None, Tensor ln_scale = None,
          Tensor ln_bias = None, float dropout_rate = 0.5, float ln_epsilon = 1e-5,
          bool training = true, str mode = "upscale_in_train", str name = None)
  output : Tensor(out), Tensor(seed_offset)
  intermediate : seed_offset
  infer_meta : {func : fused.bias_dropout_residual_layer_norm}
  kernel :
    lower : lowering.fused.bias_dropout_residual_layer_norm
    batch_axes : {x : -2, residual : -2}
    func :
      - {device : cpu, backend : [flash, mem_efficient], run : cpu.rowwise.step_launch.forward}
      - {device : cuda, backend : [flash, mem_efficient], run : cuda.rowwise.step.forward}
      - {device : [cpu, cuda], backend : math, run : math.step.forward}
  backward : fused_bias_dropout_residual_layer_norm_grad
  doc : |
    Compute `layer_norm(residual + dropout(x + bias))` over the last axis.

    - `bias`, `ln_scale`, `ln_bias`: `[features]`, of any float dtype.
    - `mode`: `"upscale_in_train"` divides what dropout keeps by `1 - rate`.
      `"downscale_in_infer"` leaves it, and multiplies by `1 - rate` when not `training`.

    By default half of the elements are dropped: pass `training=False` for inference.
  samples :
    - {x : [2, 35, 43], residual : [2, 35, 43], bias : [43], ln_scale : [43], ln_bias : [43]}
    - {x : [3, 1100], residual : [3, 1100], ln_scale : {shape : [1100], dtype : float32},
       dropout_rate : 0.25, training : false, mode : downscale_in_infer, ln_epsilon : 0.5}
    - {x : [16], residual : [16], bias : [16], dropout_rate : 1.0}
    - {x : [0, 3, 8], residual : [0, 3, 8], bias : [8], ln_scale : [8]}
    - {x : [2, 0], residual : [2, 0], ln_bias : [0]}
    - {x : [2, 8], residual : [1, 8], raises : ValueError, match : residual must be}
    - {x : [0, 8], residual : [0, 8], bias : [7], raises : ValueError, match : bias must be}
    - {x : [2, 8], residual : [2, 8], mode : downgrade_in_infer, raises : ValueError,
       match : mode must be}
    - {x : [2, 8], residual : [2, 8], ln_epsilon : -1.0, raises : ValueError, match : ln_epsilon}

- backward_op : fused_bias_dropout_residual_layer_norm_grad
  forward : fused_bias_dropout_residual_layer_norm
  output : Tensor(x_grad), Tensor(residual_grad), Tensor(bias_grad), Tensor(ln_scale_grad),
           Tensor(ln_bias_grad)
  optional : bias_grad, ln_scale_grad, ln_bias_grad
  infer_meta : {func : gradient.like_inputs}
  kernel :
    func :
      - {device : cpu, backend : [flash, mem_efficient], run : cpu.rowwise.step_launch.backward}
      - {device : cuda, backend : [flash, mem_efficient], run : cuda.rowwise.step.backward}
      - {device : [cpu, cuda], backend : math, run : math.step.backward}

- op : fused_feedforward
  args : (Tensor x, Tensor linear1_weight, Tensor linear2_weight, Tensor linear1_bias = None,
          Tensor linear2_bias = None, Tensor ln1_scale = None, Tensor ln1_bias = None,
          Tensor ln2_scale = None, Tensor ln2_bias = None, float dropout1_rate = 0.5,
          float dropout2_rate = 0.5, str activation = "relu", float ln1_epsilon = 1e-5,
          float ln2_epsilon = 1e-5, bool pre_layer_norm = false, bool training = true,
          str mode = "upscale_in_train", int ring_id = -1, bool add_residual = true,
          str name = None)
  output : Tensor(out), Tensor(hidden), Tensor(projected), Tensor(seed_offset)
  intermediate : hidden, projected, seed_offset
  infer_meta : {func : fused.feedforward}
  kernel :
    lower : lowering.fused.feedforward
    batch_axes : {x : -2}
    func : &block
      - {device : cpu, backend : [flash, mem_efficient], run : cpu.rowwise.block_launch.forward}
      - {device : cuda, backend : [flash, mem_efficient], run : cuda.rowwise.block.forward}
      - {device : [cpu, cuda], backend : math, run : math.block.forward}
  backward : fused_feedforward_grad
  doc : |
    A transformer's feed-forward block on `[..., features]`.

    Computes `x + dropout2(dropout1(activation(h @ W1 + b1)) @ W2 + b2)`. With `pre_layer_norm`, `h`
    is `x` under the `ln1` norm. Otherwise `h` is `x`, and the `ln2` norm is applied to the result.

    - `linear1_weight`, `linear2_weight`: `[features, hidden]` and `[hidden, features]`, in the
      dtype of `x`. Biases and norm parameters may be of any float dtype.
    - `activation`: `"relu"`, or `"gelu"` in its exact form.
    - `training`, `mode`: as in `fused_bias_dropout_residual_layer_norm`.
    - `ring_id`: the process group whose ranks each hold a slice of `hidden`, or -1.
    - `add_residual`: False leaves out the leading `x +`.
  samples :
    - {x : [2, 19, 20], linear1_weight : {shape : [20, 43], scale : 0.2}, linear1_bias : [43],
       linear2_weight : {shape : [43, 20], scale : 0.2}, linear2_bias : [20], ln1_scale : [20],
       ln2_scale : [20], ln2_bias : [20], activation : gelu, dropout1_rate : 0.2}
    - {x : [5, 16], linear1_weight : [16, 9], linear2_weight : [9, 16], pre_layer_norm : true,
       ln1_scale : {shape : [16], dtype : float32}, ln1_bias : {shape : [16], dtype : float32},
       activation : gelu, training : false, mode : downscale_in_infer}
    - {x : [1, 2, 3, 8], linear1_weight : [8, 33], linear2_weight : [33, 8], add_residual : false,
       mode : downscale_in_infer}
    - {x : [2, 8], linear1_weight : [8, 0], linear2_weight : [0, 8], linear1_bias : [0],
       linear2_bias : [8]}
    - {x : [0, 3, 8], linear1_weight : [8, 4], linear2_weight : [4, 8], linear1_bias : [4]}
    - {x : [2, 8], linear1_weight : [4, 8], linear2_weight : [8, 4], raises : ValueError,
       match : linear1_weight must be}
    - {x : [2, 8], linear1_weight : [8, 4], linear2_weight : [4, 8], activation : tanh,
       raises : ValueError, match : activation must be}
    - {x : [2, 8], linear1_weight : [8, 4], linear2_weight : [4, 8], dropout2_rate : 1.5,
       raises : ValueError, match : dropout2_rate}
    - {x : [2, 8], linear1_weight : {shape : [8, 4], dtype : float64}, linear2_weight : [4, 8],
       raises : TypeError, match : one dtype}
    - {x : [2, 8], linear1_weight : [8, 4], linear2_weight : [4, 8], ring_id : 99,
       raises : ValueError, match : ring_id}

- backward_op : fused_feedforward_grad
  forward : fused_feedforward
  output : Tensor(x_grad), Tensor(linear1_weight_grad), Tensor(linear2_weight_grad),
           Tensor(linear1_bias_grad), Tensor(linear2_bias_grad), Tensor(ln1_scale_grad),
           Tensor(ln1_bias_grad), Tensor(ln2_scale_grad), Tensor(ln2_bias_grad)
  optional : linear1_weight_grad, linear2_weight_grad, linear1_bias_grad, linear2_bias_grad,
             ln1_scale_grad, ln1_bias_grad, ln2_scale_grad, ln2_bias_grad
  infer_meta : {func : gradient.like_inputs}
  kernel :
    func : &block_grad
      - {device : cpu, backend : [flash, mem_efficient], run : cpu.rowwise.block_launch.backward}
      - {device : cuda, backend : [flash, mem_efficient], run : cuda.rowwise.block.backward}
      - {device : [cpu, cuda], backend : math, run : math.block.backward}

- op : fused_multi_head_attention
  args : (Tensor x, Tensor qkv_weight, Tensor linear_weight, bool pre_layer_norm = false,
          Tensor pre_ln_scale = None, Tensor pre_ln_bias = None, Tensor ln_scale = None,
          Tensor ln_bias = None, float pre_ln_epsilon = 1e-5, Tensor qkv_bias = None,
          Tensor linear_bias = None, Tensor cache_kv = None, Tensor attn_mask = None,
          float dropout_rate = 0.5, float attn_dropout_rate = 0.5, float ln_epsilon = 1e-5,
          bool training = true, str mode = "upscale_in_train", int ring_id = -1,
          bool add_residual = true, int num_heads = -1, bool transpose_qkv_wb = false,
          str name = None)
  output : Tensor(out), Tensor(cache_kv_out), Tensor(qkv), Tensor(context), Tensor(softmax_state),
           Tensor(projected), Tensor(seed_offset)
  intermediate : qkv, context, softmax_state, projected, seed_offset
  returned_when : {cache_kv_out : cache_kv}
  infer_meta : {func : fused.multi_head_attention}
  kernel :
    lower : lowering.fused.multi_head_attention
    batch_axes : {x : -3, cache_kv : -4, attn_mask : -4}
    head_size : qkv
    calls_ops : true
    func : &attention_block
      - {device : cpu, backend : flash, run : cpu.rowwise.block_launch.forward, max_head_size : 256}
      - {device : cpu, backend : mem_efficient, run : cpu.rowwise.block_launch.forward}
      - {device : cuda, backend : flash, run : cuda.rowwise.block.forward, dtypes : [float16, bfloat16],
         max_head_size : 256, min_capability : 80}
      - {device : cuda, backend : mem_efficient, run : cuda.rowwise.block.forward}
      - {device : [cpu, cuda], backend : math, run : math.block.forward}
  backward : fused_multi_head_attention_grad
  doc : |
    A transformer's self-attention block on `[batch, length, features]`.

    Computes `x + dropout(attention(h @ Wqkv + qkv_bias) @ linear_weight + linear_bias)`. With
    `pre_layer_norm`, `h` is `x` under the `pre_ln` norm. Otherwise `h` is `x`, and the `ln` norm is
    applied to the result.

    - `qkv_weight`, `qkv_bias`: `[3, heads, head size, features]` and `[3, heads, head size]`. With
      `transpose_qkv_wb`, `[features, 3 * features]` and `[3 * features]`, split by `num_heads`.
    - `linear_weight`: `[heads * head size, features]`. Weights have the dtype of `x`; biases and
      norm parameters may be of any float dtype.
    - `cache_kv`: `[2, batch, heads, cached length, head size]`, earlier keys and values.
    - `attn_mask`: broadcasts to `[batch, heads, length, cached length + length]`. Float: added.
      Bool or integer: nonzero keeps. Nothing is causal unless the mask says so.
    - `training`, `mode`: as in `fused_bias_dropout_residual_layer_norm`, for both dropouts.
    - `ring_id`: the process group whose ranks each hold some of the heads, or -1. Only with a group
      may `heads * head size` differ from `features`.
    - `add_residual`: False leaves out the leading `x +`.

    Returns `out`, or with `cache_kv`, `(out, a new cache that ends with this call's tokens)`.
  samples :
    - {x : [2, 19, 24], qkv_weight : {shape : [3, 2, 12, 24], scale : 0.2}, qkv_bias : [3, 2, 12],
       linear_weight : {shape : [24, 24], scale : 0.2}, linear_bias : [24], pre_ln_scale : [24],
       ln_scale : [24], ln_bias : [24], attn_mask : {shape : [2, 1, 19, 19], hidden : 0.2},
       attn_dropout_rate : 0.2, num_heads : 2}
    - {x : [2, 3, 16], qkv_weight : {shape : [16, 48], scale : 0.2}, qkv_bias : [48],
       linear_weight : [16, 16], transpose_qkv_wb : true, num_heads : 2, pre_layer_norm : true,
       pre_ln_scale : {shape : [16], dtype : float32}, cache_kv : [2, 2, 2, 40, 8],
       attn_mask : {shape : [2, 1, 1, 43], dtype : int64, high : 4}, training : false,
       mode : downscale_in_infer}
    - {x : [1, 5, 9], qkv_weight : {shape : [3, 1, 9, 9], scale : 0.3}, linear_weight : [9, 9],
       cache_kv : [2, 1, 1, 0, 9], add_residual : false, mode : downscale_in_infer,
       dropout_rate : 0.1, attn_dropout_rate : 0.1}
    - {x : [1, 0, 8], qkv_weight : [3, 2, 4, 8], linear_weight : [8, 8], qkv_bias : [3, 2, 4],
       ln_scale : [8], cache_kv : [2, 1, 2, 3, 4]}
    - {x : [0, 3, 8], qkv_weight : [3, 2, 4, 8], linear_weight : [8, 8]}
    - {x : [1, 3, 0], qkv_weight : [3, 0, 4, 0], linear_weight : [0, 0]}
    - {x : [3, 8], qkv_weight : [3, 2, 4, 8], linear_weight : [8, 8], raises : ValueError,
       match : x must be}
    - {x : [0, 3, 8], qkv_weight : [3, 2, 3, 8], linear_weight : [6, 8], raises : ValueError,
       match : must add up}
    - {x : [1, 3, 8], qkv_weight : [8, 24], linear_weight : [8, 8], transpose_qkv_wb : true,
       num_heads : 3, raises : ValueError, match : num_heads must divide}
    - {x : [1, 3, 8], qkv_weight : [8, 24], linear_weight : [8, 8], transpose_qkv_wb : true,
       raises : ValueError, match : needs num_heads}
    - {x : [1, 3, 8], qkv_weight : [3, 2, 4, 8], linear_weight : [8, 8], linear_bias : [7],
       raises : ValueError, match : linear_bias must be}
    - {x : [1, 3, 8], qkv_weight : [3, 2, 4, 8], linear_weight : [8, 8],
       cache_kv : [2, 1, 2, 5, 4], attn_mask : [3, 3], raises : ValueError, match : attn_mask must}
    - {x : [1, 3, 8], qkv_weight : [3, 1, 4, 8], linear_weight : [4, 8], ring_id : 99,
       raises : ValueError, match : ring_id}

- backward_op : fused_multi_head_attention_grad
  forward : fused_multi_head_attention
  output : Tensor(x_grad), Tensor(qkv_weight_grad), Tensor(linear_weight_grad),
           Tensor(pre_ln_scale_grad), Tensor(pre_ln_bias_grad), Tensor(ln_scale_grad),
           Tensor(ln_bias_grad), Tensor(qkv_bias_grad), Tensor(linear_bias_grad),
           Tensor(cache_kv_grad), Tensor(attn_mask_grad)
  optional : qkv_weight_grad, linear_weight_grad, pre_ln_scale_grad, pre_ln_bias_grad,
             ln_scale_grad, ln_bias_grad, qkv_bias_grad, linear_bias_grad, cache_kv_grad,
             attn_mask_grad
  infer_meta : {func : gradient.like_inputs}
  kernel :
    calls_ops : true
    func : *block_grad

- op : fused_linear
  args : (Tensor x, Tensor weight, Tensor bias = None, bool transpose_weight = false,
          str name = None)
  output : Tensor(out)
  infer_meta : {func : transformer.linear}
  kernel :
    lower : lowering.linear.linear
    batch_axes : {x : -2}
    func : *block
  backward : fused_linear_grad
  doc : |
    Compute `x @ weight + bias` on `[..., features]`, with the products of the fused blocks.

    - `weight`: `[features, outputs]`, or with `transpose_weight`, `[outputs, features]`. It has the
      dtype of `x`. Neither layout is copied.
    - `bias`: `[outputs]`, of any float dtype.
  samples :
    - {x : [2, 19, 20], weight : [20, 43], bias : [43]}
    - {x : [3, 70], weight : [37, 70], transpose_weight : true,
       bias : {shape : [37], dtype : float32}}
    - {x : [33], weight : [33, 130]}
    - {x : [2, 0], weight : [0, 5], bias : [5]}
    - {x : [0, 3, 8], weight : [8, 4], bias : [4]}
    - {x : [2, 8], weight : [8, 0]}
    - {x : [2, 8], weight : [4, 8], raises : ValueError, match : weight must be}
    - {x : [0, 8], weight : [8, 4], bias : [8], raises : ValueError, match : bias must be}
    - {x : [2, 8], weight : {shape : [8, 4], dtype : float64}, raises : TypeError, match : one dtype}

- backward_op : fused_linear_grad
  forward : fused_linear
  output : Tensor(x_grad), Tensor(weight_grad), Tensor(bias_grad)
  optional : x_grad, weight_grad, bias_grad
  infer_meta : {func : gradient.like_inputs}
  kernel :
    func : *block_grad

- op : fused_multi_transformer
  args : (Tensor x, Tensor[] ln_scales, Tensor[] ln_biases, Tensor[] qkv_weights,
          Tensor[] qkv_biases, Tensor[] linear_weights, Tensor[] linear_biases,
          Tensor[] ffn_ln_scales, Tensor[] ffn_ln_biases, Tensor[] ffn1_weights,
          Tensor[] ffn1_biases, Tensor[] ffn2_weights, Tensor[] ffn2_biases,
          bool pre_layer_norm = true, float epsilon = 1e-5, float residual_alpha = 1.0,
          Tensor[] cache_kvs = None, IntArray beam_offset = None, Tensor[] pre_caches = None,
          IntArray seq_lens = None, Tensor rotary_embs = None, IntArray time_step = None,
          Tensor attn_mask = None, float dropout_rate = 0.0, int rotary_emb_dims = 0,
          str activation = "gelu", bool training = false, str mode = "upscale_in_train",
          bool trans_qkvw = true, int ring_id = -1, str norm_type = "layernorm",
          bool use_neox_rotary_style = false, int gqa_group_size = -1, str name = None)
  optional : ln_scales, ln_biases, qkv_biases, linear_biases, ffn_ln_scales, ffn_ln_biases,
             ffn1_biases, ffn2_biases
  output : Tensor(out), Tensor[](cache_kvs_out){cache_kvs.size()}, Tensor(context),
           Tensor(seed_offset)
  inplace : (cache_kvs -> cache_kvs_out)
  intermediate : context, seed_offset
  returned_when : {cache_kvs_out : cache_kvs}
  infer_meta : {func : transformer.multi_transformer}
  kernel :
    lower : lowering.transformer.multi_transformer
    head_size : context
    growing : {attn_mask : 3}
    calls_ops : true
    func : *attention_block
  doc : |
    All the layers of a transformer on `[batch, length, features]`, for inference.

    Each list has a tensor for each layer. Weights and caches have the dtype of `x`. Biases and norm
    parameters may be of any float dtype, or None. `H` heads of size `D` share `Hk` key heads.

    - `qkv_weights`: `[3, H, D, features]`. With `gqa_group_size = Hk`, `[H + 2 Hk, D, features]`.
      Without `trans_qkvw`, `features` comes first. `qkv_biases` lack that axis, or are flat.
    - `linear_weights`, `ffn1_weights`, `ffn2_weights`: `[H * D, features]`, `[features, hidden]`
      and `[hidden, features]`.
    - `activation`: `"gelu"` or `"relu"`. With `"geglu"` or `"swiglu"`, `ffn1_weights` has
      `2 * hidden` columns, whose first half is activated and multiplies the second.
    - `norm_type`: `"layernorm"` or `"rmsnorm"`. It comes before each block if `pre_layer_norm`, and
      otherwise after it. Each block adds `residual_alpha` times its input.
    - `cache_kvs`: `[2, batch, Hk, slots, D]`, written in place.
    - `pre_caches`: `[2, batch, Hk, prefix, D]`, keys and values that come before the prompt. They
      have slots but no positions, so give them again to decode with `rotary_embs` of several rows.
    - `time_step`: None for a prompt. Otherwise `x` has one token, and this many are cached.
    - `seq_lens`: `[batch]`. For a prompt, its lengths. With `time_step`, each sequence's own step,
      where 0 skips the sequence. Rows that are left out give zeros.
    - `beam_offset`: when decoding, `[batch / beams, beams, slots]`. It names the beam whose cache
      holds each earlier token, as in `masked_multihead_attention`.
    - `rotary_embs`: cosines and sines, `[2, batch or 1, 1, rows, D or D / 2]`, with
      `rotary_emb_dims=1`. A token takes the row of its position, or if decoding, the only row.
      Neighbours turn together. With `use_neox_rotary_style` halves do, within each of
      `rotary_emb_dims` equal parts of a head.
    - `attn_mask`: `[batch or 1, H or 1, length, keys]`, or the top-left corner of a larger one.
      Float: added. Bool or integer: nonzero keeps. A prompt is causal only if there is no mask.
    - `dropout_rate`, `training`, `mode`: as in `fused_bias_dropout_residual_layer_norm`, for the
      attention weights, the activation and each block's result.
    - `ring_id`: the process group whose ranks each hold some heads and a slice of `hidden`, or -1.

    Returns `out`, or with `cache_kvs`, `(out, cache_kvs)`.
  samples :
    - {x : [2, 19, 16], ln_scales : &scales [[16], [16]], ln_biases : *scales,
       qkv_weights : [&qkv {shape : [3, 2, 8, 16], scale : 0.15}, *qkv],
       qkv_biases : [[3, 2, 8], null], linear_biases : *scales, ffn2_biases : *scales,
       linear_weights : &square [&weight {shape : [16, 16], scale : 0.15}, *weight],
       ffn_ln_scales : *scales, ffn_ln_biases : *scales, ffn1_weights : *square,
       ffn1_biases : *scales, ffn2_weights : *square, pre_layer_norm : false, residual_alpha : 1.5,
       attn_mask : {shape : [2, 1, 19, 19], hidden : 0.2}, dropout_rate : 0.1, training : true}
    - {x : [2, 5, 16], ln_scales : [{shape : [16], dtype : float32}], ln_biases : null,
       qkv_weights : [{shape : [4, 8, 16], scale : 0.15}], qkv_biases : [[32]],
       linear_weights : [*weight], linear_biases : null, ffn_ln_scales : [[16]],
       ffn_ln_biases : null, ffn1_weights : [{shape : [16, 18], scale : 0.15}],
       ffn1_biases : [[18]], ffn2_weights : [{shape : [9, 16], scale : 0.15}], ffn2_biases : null,
       cache_kvs : [[2, 2, 1, 9, 8]], pre_caches : [[2, 2, 1, 3, 8]], seq_lens : [5, 2],
       rotary_embs : {shape : [2, 1, 1, 9, 8], dtype : float32, scale : 0.7}, rotary_emb_dims : 1,
       use_neox_rotary_style : true, activation : swiglu, norm_type : rmsnorm, gqa_group_size : 1}
    - {x : [2, 1, 16], qkv_weights : [{shape : [16, 3, 2, 8], scale : 0.15}], trans_qkvw : false,
       cache_kvs : [[2, 2, 2, 9, 8]], time_step : [8], seq_lens : [0, 8], rotary_emb_dims : 1,
       rotary_embs : [2, 2, 1, 1, 4], attn_mask : {shape : [2, 2, 1, 8], dtype : bool},
       ln_scales : null, ln_biases : null, qkv_biases : null, linear_biases : null,
       ffn_ln_scales : null, ffn_ln_biases : null, ffn1_biases : null, ffn2_biases : null,
       linear_weights : [*weight], ffn1_weights : [*weight], ffn2_weights : [*weight]}
    - {x : [2, 0, 16], qkv_weights : [*qkv], cache_kvs : [[2, 2, 2, 9, 8]],
       ln_scales : null, ln_biases : null, qkv_biases : null, linear_biases : null,
       ffn_ln_scales : null, ffn_ln_biases : null, ffn1_biases : null, ffn2_biases : null,
       linear_weights : [*weight], ffn1_weights : [*weight], ffn2_weights : [*weight]}
    - {x : [0, 1, 16], qkv_weights : [*qkv], cache_kvs : [[2, 0, 2, 9, 8]], time_step : 3,
       ln_scales : null, ln_biases : null, qkv_biases : null, linear_biases : null,
       ffn_ln_scales : null, ffn_ln_biases : null, ffn1_biases : null, ffn2_biases : null,
       linear_weights : [*weight], ffn1_weights : [*weight], ffn2_weights : [*weight]}
    - {x : [2, 1, 16], qkv_weights : [*qkv], cache_kvs : [[2, 2, 2, 9, 8]], time_step : 9,
       ln_scales : null, ln_biases : null, qkv_biases : null, linear_biases : null,
       ffn_ln_scales : null, ffn_ln_biases : null, ffn1_biases : null, ffn2_biases : null,
       linear_weights : [*weight], ffn1_weights : [*weight], ffn2_weights : [*weight],
       raises : ValueError, match : time_step must be from 0 to 8}
    - {x : [0, 1, 16], qkv_weights : [[7, 8, 16]], gqa_group_size : 2,
       ln_scales : null, ln_biases : null, qkv_biases : null, linear_biases : null,
       ffn_ln_scales : null, ffn_ln_biases : null, ffn1_biases : null, ffn2_biases : null,
       linear_weights : [*weight], ffn1_weights : [*weight], ffn2_weights : [*weight],
       raises : ValueError, match : number of key heads}

- op : fused_rotary_position_embedding
  args : (Tensor q, Tensor k = None, Tensor v = None, Tensor sin = None, Tensor cos = None,
          IntArray position_ids = None, bool use_neox_rotary_style = true, bool time_major = false,
          float rotary_emb_base = 10000.0)
  output : Tensor(out_q), Tensor(out_k), Tensor(out_v)
  infer_meta :
    func : rotary.embedding
    param : [q, k, v, sin, cos, position_ids, time_major, rotary_emb_base]
  kernel :
    lower : lowering.rotary.embedding
    batch_axes : {q : -2, k : -2, v : -2}
    growing : {sin : 1, cos : 1}
    func :
      - {device : cpu, backend : [flash, mem_efficient], run : cpu.rowwise.rotation_launch.rotate}
      - {device : cuda, backend : [flash, mem_efficient], run : cuda.rowwise.rotation.rotate}
      - {device : [cpu, cuda], backend : math, run : math.rotation.rotate}
  backward : fused_rotary_position_embedding_grad
  doc : |
    Turn each pair of channels of `q`, `k` and `v` by an angle that grows with the token's position.

    - `q`, `k`, `v`: `[batch, length, heads, head size]`, or with `time_major`, the length first.
    - `sin`, `cos`: `[positions, width]` or `[1 or batch, positions, 1, width]`, of any float dtype,
      with a column for each channel. Channels past `width` are copied. Without tables, pair `n`
      turns by `position * rotary_emb_base ** (-2 * n / head size)`, worked out in float64.
    - `position_ids`: `[1 or batch, length]`. By default a token's position is its row.
    - `use_neox_rotary_style`: True pairs neighbouring channels, and False pairs the two halves.

    Returns `(q, k, v)`, with None for each one that was not given. The tables get no gradient.
  samples :
    - {q : [2, 7, 4, 40], k : [2, 7, 2, 40], v : [2, 7, 2, 40]}
    - {q : [2, 3, 5, 20], k : [2, 3, 1, 20], sin : [1, 11, 1, 20], cos : [1, 11, 1, 20],
       position_ids : [[10, 0, 4], [3, 3, 9]], use_neox_rotary_style : false}
    - {q : [5, 2, 2, 23], k : [5, 2, 1, 23], sin : {shape : [6, 18], dtype : float32},
       cos : {shape : [6, 18], dtype : float32}, time_major : true}
    - {q : [2, 2, 1, 64], position_ids : [[1000000, 65537]], use_neox_rotary_style : false,
       rotary_emb_base : 500000.0}
    - {q : [0, 3, 2, 8], k : [0, 3, 2, 8]}
    - {q : [1, 3, 0, 8], k : [1, 3, 2, 8]}
    - {q : [1, 3, 2, 0], use_neox_rotary_style : false}
    - {q : [1, 3, 2, 7], raises : ValueError, match : multiple of 2}
    - {q : [1, 3, 3, 8], v : [1, 3, 2, 8], raises : ValueError, match : must divide}
    - {q : [1, 3, 2, 8], sin : [3, 8], raises : ValueError, match : both sin and cos}
    - {q : [1, 3, 2, 8], sin : [2, 8], cos : [2, 8], raises : ValueError, match : a row for each}
    - {q : [1, 2, 2, 8], sin : [4, 8], cos : [4, 8], position_ids : [[0, 4]], raises : ValueError,
       match : position_ids must be from 0 to 3}

- backward_op : fused_rotary_position_embedding_grad
  forward : fused_rotary_position_embedding
  args : (Tensor q, Tensor k, Tensor v, Tensor out_q_grad, Tensor out_k_grad, Tensor out_v_grad)
  output : Tensor(q_grad), Tensor(k_grad), Tensor(v_grad)
  infer_meta : {func : gradient.like_inputs}
  kernel :
    func :
      - {device : cpu, backend : [flash, mem_efficient], run : cpu.rowwise.rotation_launch.backward}
      - {device : cuda, backend : [flash, mem_efficient], run : cuda.rowwise.rotation.backward}
      - {device : [cpu, cuda], backend : math, run : math.rotation.backward}

- op : masked_multihead_attention
  args : (Tensor x, Tensor cache_kv = None, Tensor bias = None, Tensor src_mask = None,
          IntArray cum_offsets = None, IntArray sequence_lengths = None,
          Tensor rotary_tensor = None, IntArray beam_cache_offset = None,
          Tensor qkv_out_scale = None, Tensor out_shift = None, Tensor out_smooth = None,
          int seq_len = 1, int rotary_emb_dims = 0, bool use_neox_rotary_style = false,
          str compute_dtype = "default", float out_scale = -1, int quant_round_type = 1,
          float quant_max_bound = 127.0, float quant_min_bound = -127.0)
  output : Tensor(out), Tensor(cache_kv_out), Tensor(beam_cache_offset_out)
  inplace : (cache_kv -> cache_kv_out)
  infer_meta : {func : decoding.masked}
  kernel :
    lower : lowering.masked.step
    param : [x, cache_kv, bias, src_mask, sequence_lengths, rotary_tensor, beam_cache_offset,
             qkv_out_scale, out_shift, out_smooth, rotary_emb_dims, use_neox_rotary_style,
             out_scale, quant_round_type, quant_max_bound, quant_min_bound]
    head_size : cache_kv
    growing : {src_mask : 3}
    calls_ops : true
    func : &staged
      - {device : cpu, backend : flash, run : cpu.stages_launch.forward, max_head_size : 256}
      - {device : cpu, backend : mem_efficient, run : cpu.stages_launch.forward}
      - {device : cuda, backend : flash, run : cuda.stages.forward, dtypes : [float16, bfloat16],
         max_head_size : 256, min_capability : 80}
      - {device : cuda, backend : mem_efficient, run : cuda.stages.forward}
      - {device : [cpu, cuda], backend : math, run : math.stages.forward}
  doc : |
    One decoding step: put each sequence's new key and value in slot `t`, and attend to slots 0 to `t`.

    - `x`: `[batch, (heads + 2 * key heads) * head size]`: queries, then keys, then values.
    - `cache_kv`: `[2, batch or more, key heads, length, head size]`, which is written in place.
    - `sequence_lengths`: `[batch]` or `[batch, 1]`, each `t`. A negative one skips its sequence.
      Without it, `t` is the last column of `src_mask`.
    - `src_mask`: `[batch, 1 or heads, 1, t + 1 or more]`. Float: added. Bool: True keeps.
    - `rotary_tensor`: `[2, batch, 1, 1, head size]`, the new token's cosines and then its sines. It
      applies if `rotary_emb_dims` is above 0. Neighbours are paired, or with
      `use_neox_rotary_style`, the halves of each of `rotary_emb_dims` parts of a head.
    - `beam_cache_offset`: `[batch / beams, beams, length]`, the beam whose cache holds each earlier
      token. 0 means the sequence's own.
    - `qkv_out_scale`, `bias`: make the input `x * qkv_out_scale + bias`. An int32 `x` is computed
      in `compute_dtype`: `"fp16"`, `"bf16"`, `"fp32"`, `"fp64"`, or by default the cache's.
    - `out_shift`, `out_smooth`: make the result `(out + out_shift) * out_smooth`.
    - `out_scale`: above 0, the result is multiplied by `out_scale * quant_max_bound`, kept within
      the bounds and stored as int8, or as float8 if `quant_max_bound` is 448. Ties round to even if
      `quant_round_type` is 0, and away from zero if it is 1.
    - `cum_offsets` must be None, and `seq_len` has no effect, as in Paddle.

    Returns `(out, cache_kv, beam_cache_offset)`, with `out` as `[batch, heads * head size]`. The
    offsets are a copy, in int32 if they were, and otherwise in int64.
  samples :
    - {x : [3, 160], cache_kv : [2, 3, 2, 70, 20], bias : [8, 20], sequence_lengths : [69, -1, 0],
       rotary_tensor : {shape : [2, 3, 1, 1, 20], dtype : float32, scale : 0.7},
       rotary_emb_dims : 2, use_neox_rotary_style : true}
    - {x : [2, 96], cache_kv : [2, 3, 2, 13, 16], src_mask : {shape : [2, 2, 1, 11], hidden : 0.2},
       rotary_tensor : {shape : [2, 2, 16], scale : 0.7}, rotary_emb_dims : 1, out_shift : [32],
       out_smooth : [32]}
    - {x : {shape : [2, 48], dtype : int32, high : 50}, cache_kv : [2, 2, 1, 9, 16],
       qkv_out_scale : {shape : [3, 1, 16], dtype : float32, scale : 0.02},
       sequence_lengths : [[3], [8]], src_mask : [4, 1, 1, 12]}
    - {x : [4, 48], cache_kv : [2, 4, 1, 5, 16], sequence_lengths : [4, 4, 2, 3],
       beam_cache_offset : {shape : [2, 2, 5], dtype : int32, high : 2}}
    - {x : [2, 48], cache_kv : [2, 2, 1, 3, 16], sequence_lengths : [0, 0], out_scale : 0.5}
    - {x : [0, 48], cache_kv : [2, 0, 1, 3, 16], sequence_lengths : []}
    - {x : [1, 32], cache_kv : [2, 1, 1, 3, 16], sequence_lengths : [1]}
    - {x : [1, 0], cache_kv : [2, 1, 2, 3, 0], sequence_lengths : [1]}
    - {x : [1, 48], sequence_lengths : [1], raises : ValueError, match : cache_kv is needed}
    - {x : [1, 112], cache_kv : [2, 1, 2, 3, 16], sequence_lengths : [1], raises : ValueError,
       match : must divide}
    - {x : [1, 48], cache_kv : [2, 1, 0, 3, 16], sequence_lengths : [1], raises : ValueError,
       match : must divide}
    - {x : [1, 48], cache_kv : [2, 1, 1, 3, 16], sequence_lengths : [3], raises : ValueError,
       match : sequence_lengths must be below 3}
    - {x : [1, 48], cache_kv : [2, 1, 1, 3, 16], src_mask : [1, 1, 1, 4], raises : ValueError,
       match : src_mask must have}
    - {x : [1, 48], cache_kv : [2, 1, 1, 3, 16], sequence_lengths : [1], cum_offsets : [0],
       raises : ValueError, match : cum_offsets}

- op : block_multihead_attention
  args : (Tensor qkv, Tensor key_cache, Tensor value_cache, IntArray seq_lens_encoder,
          IntArray seq_lens_decoder, IntArray seq_lens_this_time, IntArray padding_offsets,
          IntArray cum_offsets, IntArray cu_seqlens_q, IntArray cu_seqlens_k, IntArray block_tables,
          Tensor pre_key_cache = None, Tensor pre_value_cache = None,
          FloatArray cache_k_quant_scales = None, FloatArray cache_v_quant_scales = None,
          FloatArray cache_k_dequant_scales = None, FloatArray cache_v_dequant_scales = None,
          Tensor qkv_out_scale = None, Tensor qkv_bias = None, Tensor out_shift = None,
          Tensor out_smooth = None, IntArray max_enc_len_this_time = None,
          IntArray max_dec_len_this_time = None, Tensor rope_emb = None, Tensor mask = None,
          Tensor tgt_mask = None, int max_seq_len = -1, int block_size = 64,
          bool use_neox_style = false, bool use_dynamic_cachekv_quant = false,
          int quant_round_type = 1, float quant_max_bound = 127.0, float quant_min_bound = -127.0,
          float out_scale = -1, str compute_dtype = "default", float rope_theta = 10000.0)
  optional : padding_offsets, cum_offsets, cu_seqlens_k
  output : Tensor(out), Tensor(qkv_out), Tensor(key_cache_out), Tensor(value_cache_out)
  inplace : (qkv -> qkv_out), (key_cache -> key_cache_out), (value_cache -> value_cache_out)
  may_write : cache_k_quant_scales, cache_v_quant_scales, cache_k_dequant_scales,
              cache_v_dequant_scales
  zeroed : out
  infer_meta : {func : decoding.block}
  kernel :
    lower : lowering.block_attention.block
    param : [qkv, key_cache, value_cache, seq_lens_encoder, seq_lens_decoder, seq_lens_this_time,
             cu_seqlens_q, block_tables, pre_key_cache, pre_value_cache, cache_k_quant_scales,
             cache_v_quant_scales, cache_k_dequant_scales, cache_v_dequant_scales, qkv_out_scale,
             qkv_bias, out_shift, out_smooth, max_enc_len_this_time, max_dec_len_this_time,
             rope_emb, mask, tgt_mask, use_neox_style, use_dynamic_cachekv_quant, quant_round_type,
             quant_max_bound, quant_min_bound, out_scale, compute_dtype, rope_theta]
    head_size : key_cache
    growing : {tgt_mask : 3}
    calls_ops : true
    func : *staged
  doc : |
    Attention on a paged cache, for a batch in which some sequences are prompts and others decode.

    A sequence decodes one token, at position `seq_lens_decoder`, if that is above 0. Otherwise it is
    a prompt of `seq_lens_encoder` tokens. The batch is as long as `seq_lens_this_time`; other
    arguments may have room for more.

    - `qkv`: `[tokens, (heads + 2 * key heads) * head size]`. Sequence `b` has
      `seq_lens_this_time[b]` rows, from `cu_seqlens_q[b]` on.
    - `key_cache`, `value_cache`: `[blocks, key heads, block_size, head size]`. Slot `t` of sequence
      `b` is in block `block_tables[b, t // block_size]`.
    - `pre_key_cache`, `pre_value_cache`: `[batch, key heads, length, head size]`. They fill the
      first slots at prefill, and are given again to decode.
    - `mask`, `tgt_mask`: `[batch, 1 or heads, queries, keys]` for prompts, and with one query for
      decoding. They may be larger. A prompt is causal only with neither a mask nor a pre-cache.
    - `rope_emb`: `[2, 1 or batch, positions, 1, head size or half of it]`, cosines and then sines.
      Neighbours are paired, or with `use_neox_style`, halves. Neighbours decode past the last
      position by angles from `rope_theta`.
    - The four `cache_*_scales`: for uint8 caches, which hold `round(x * quant scale) + 128`. They
      are `[key heads]`, or with `use_dynamic_cachekv_quant`, `[batch, key heads]`, and each prompt
      then writes its own.
    - `qkv_out_scale`, `qkv_bias`, `compute_dtype`, `out_*`, `quant_*`: as in
      `masked_multihead_attention`.
    - `max_enc_len_this_time`, `max_dec_len_this_time`: on the host, they save launches when the
      lengths are on a GPU.
    - `padding_offsets`, `cum_offsets`, `cu_seqlens_k`, `max_seq_len`: follow from the others, and
      are not read. The arrays may be None.

    Returns `(out, qkv, key_cache, value_cache)`, with `out` as `[tokens, heads * head size]`. A
    float `qkv` gets its bias in place, and its prompts' rotation.
  samples :
    - {qkv : [25, 128], key_cache : [9, 2, 8, 16], value_cache : [9, 2, 8, 16], block_size : 8,
       seq_lens_encoder : [19, 0, 0, 4], seq_lens_decoder : [0, 16, 0, 0],
       seq_lens_this_time : [19, 1, 0, 4], cu_seqlens_q : [0, 19, 20, 20, 24],
       block_tables : [[4, 0, 8], [7, 1, 2], [-1, -1, -1], [5, -1, -1]], padding_offsets : null,
       cum_offsets : null, cu_seqlens_k : null, qkv_bias : [128],
       rope_emb : {shape : [2, 1, 20, 1, 8], dtype : float32, scale : 0.7}}
    - {qkv : [6, 64], key_cache : [6, 1, 4, 16], value_cache : [6, 1, 4, 16], block_size : 4,
       seq_lens_encoder : [[0], [5], [9]], seq_lens_decoder : [[7], [0], [0]],
       seq_lens_this_time : [[1], [5]], cu_seqlens_q : [[0], [1], [6]], padding_offsets : null,
       cum_offsets : [0, 4], cu_seqlens_k : [0, 1, 6], block_tables : [[4, 0, 3], [1, 2, -1]],
       pre_key_cache : [2, 1, 3, 16], pre_value_cache : [2, 1, 3, 16], use_neox_style : true,
       mask : {shape : [2, 1, 7, 10], hidden : 0.2}, tgt_mask : [2, 2, 1, 13],
       rope_emb : {shape : [2, 2, 10, 1, 16], scale : 0.7}, out_shift : [32], out_smooth : [32]}
    - {qkv : [4, 64], key_cache : &bytes {shape : [3, 1, 4, 16], dtype : uint8, high : 256},
       value_cache : *bytes, block_size : 4, seq_lens_encoder : [0, 3], seq_lens_decoder : [6, 0],
       seq_lens_this_time : [1, 3], cu_seqlens_q : [0, 1, 4], block_tables : [[2, 0], [1, 1]],
       padding_offsets : null, cum_offsets : null, cu_seqlens_k : null,
       cache_k_quant_scales : [64.0], cache_v_quant_scales : [32.0],
       cache_k_dequant_scales : [0.015625], cache_v_dequant_scales : [0.03125]}
    - {qkv : [1, 48], key_cache : [2, 1, 4, 16], value_cache : [2, 1, 4, 16], block_size : 4,
       seq_lens_encoder : [0], seq_lens_decoder : [5], seq_lens_this_time : [1],
       cu_seqlens_q : [0, 1], block_tables : [[1, 0]], padding_offsets : [0], cum_offsets : [0],
       cu_seqlens_k : [0, 1]}
    - {qkv : {shape : [1, 48], dtype : int32, high : 50}, key_cache : [2, 1, 4, 16],
       value_cache : [2, 1, 4, 16], block_size : 4, seq_lens_encoder : [0], seq_lens_decoder : [5],
       seq_lens_this_time : [1], cu_seqlens_q : [0, 1], block_tables : [[1, 0]],
       padding_offsets : [0], cum_offsets : [0], cu_seqlens_k : [0, 1],
       qkv_out_scale : {shape : [48], dtype : float32, scale : 0.02}}
    - {qkv : [0, 48], key_cache : [2, 1, 4, 16], value_cache : [2, 1, 4, 16], block_size : 4,
       seq_lens_encoder : [0], seq_lens_decoder : [5], seq_lens_this_time : [0],
       cu_seqlens_q : [0, 0], block_tables : [[1, 0]], padding_offsets : [0], cum_offsets : [0],
       cu_seqlens_k : [0, 1]}
    - {qkv : [1, 32], key_cache : [2, 1, 4, 16], value_cache : [2, 1, 4, 16], block_size : 4,
       seq_lens_encoder : [0], seq_lens_decoder : [5], seq_lens_this_time : [1],
       cu_seqlens_q : [0, 1], block_tables : [[1, 0]], padding_offsets : [0], cum_offsets : [0],
       cu_seqlens_k : [0, 1]}
    - {qkv : [1, 0], key_cache : [2, 1, 4, 0], value_cache : [2, 1, 4, 0], block_size : 4,
       seq_lens_encoder : [0], seq_lens_decoder : [5], seq_lens_this_time : [1],
       cu_seqlens_q : [0, 1], block_tables : [[1, 0]], padding_offsets : [0], cum_offsets : [0],
       cu_seqlens_k : [0, 1]}
    - {qkv : [1, 48], key_cache : [2, 0, 4, 16], value_cache : [2, 0, 4, 16], block_size : 4,
       seq_lens_encoder : [0], seq_lens_decoder : [5], seq_lens_this_time : [1],
       cu_seqlens_q : [0, 1], block_tables : [[1, 0]], padding_offsets : [0], cum_offsets : [0],
       cu_seqlens_k : [0, 1], raises : ValueError, match : must divide}
    - {qkv : [1, 48], key_cache : [2, 1, 4, 16], value_cache : [2, 1, 4, 16], block_size : 4,
       seq_lens_encoder : [0], seq_lens_decoder : [5], seq_lens_this_time : [1],
       cu_seqlens_q : [0, 1], block_tables : [[1, 2]], padding_offsets : [0], cum_offsets : [0],
       cu_seqlens_k : [0, 1], raises : ValueError, match : page number}
    - {qkv : [1, 48], key_cache : [2, 1, 4, 16], value_cache : [2, 1, 4, 16], block_size : 4,
       seq_lens_encoder : [0], seq_lens_decoder : [8], seq_lens_this_time : [1],
       cu_seqlens_q : [0, 1], block_tables : [[1, 0]], padding_offsets : [0], cum_offsets : [0],
       cu_seqlens_k : [0, 1], raises : ValueError, match : do not fit}

- op : blha_get_max_len
  args : (Tensor seq_lens_encoder, IntArray seq_lens_decoder, IntArray batch_size)
  output : Tensor(max_enc_len_this_time), Tensor(max_dec_len_this_time)
  infer_meta : {func : decoding.longest_lengths}
  kernel :
    func :
      - {device : [cpu, cuda], run : math.lengths.longest}
  doc : |
    The longest prompt, and the longest sequence that decodes, for `block_multihead_attention`.

    `batch_size` is any tensor with a row for each sequence; later lengths are left out. Returns two
    int32 tensors of shape `[1]`, on the device of `seq_lens_encoder`.
  samples :
    - {seq_lens_encoder : {shape : [7, 1], dtype : int32, high : 900},
       seq_lens_decoder : {shape : [7, 1], high : 900}, batch_size : {shape : [5]}}
    - {seq_lens_encoder : {shape : [0], dtype : int64}, seq_lens_decoder : [], batch_size : []}
    - {seq_lens_encoder : {shape : [1], dtype : int32}, seq_lens_decoder : [0], batch_size : [1, 1],
       raises : ValueError, match : room for 2 sequences}

- op : flash_attn_varlen_func
  args : &varlen_args
         (Tensor query, Tensor key, Tensor value, IntArray cu_seqlens_q, IntArray cu_seqlens_k,
          int max_seqlen_q, int max_seqlen_k, IntArray seqused_q = None, IntArray seqused_k = None,
          float softmax_scale = None, bool causal = false, Tensor qv = None,
          FloatArray q_descale = None, FloatArray k_descale = None, FloatArray v_descale = None,
          int[] window_size = {-1, -1}, float softcap = 0.0, int num_splits = 1,
          bool pack_gqa = None, int sm_margin = 0)
  output : &varlen_outputs Tensor(out), Tensor(lse), Tensor(softmax_state)
  intermediate : softmax_state
  zeroed : out, lse
  hook_args : &cap (float cap = None)
  score : &capped cap * tanh(score * (1 / cap))
  infer_meta : {func : varlen.flash_v3}
  kernel : &varlen_kernel
    lower : lowering.varlen.flash_v3
    batch_axes : {query : -2, key : -2, value : -2}
    head_size : query, value
    func : *attention
  backward : flash_attn_varlen_func_grad
  doc : |
    Attention on sequences packed end to end, `[tokens, heads, head size]`, as in FlashAttention 3.

    Each sequence's last query is level with its last key, unlike in `flash_attn_unpadded`.

    - `cu_seqlens_q`, `cu_seqlens_k`: `[sequences + 1]` prefix sums of the lengths.
    - `max_seqlen_q`, `max_seqlen_k`: at least the longest sequence.
    - `seqused_q`, `seqused_k`: `[sequences]`; only this many of each one's first rows count.
    - `window_size`: `(left, right)` keeps that many keys on each side. -1 leaves a side open.
    - `softcap`: `c` above 0 gives `c * tanh(score / c)`.
    - `q_descale`, `k_descale`, `v_descale`: `[sequences, key heads]`; they multiply their tensors.
      They, and the product of the first two, are rounded to float32.
    - `qv` must be None. `num_splits`, `pack_gqa` and `sm_margin` have no effect.

    Returns `(out, lse)`, with the log-sum-exp as `[heads, tokens]`. Unused rows are zero in both.
  samples :
    - {query : [76, 4, 16], key : [100, 2, 16], value : [100, 2, 16], causal : true,
       cu_seqlens_q : [0, 70, 70, 75], cu_seqlens_k : [0, 66, 69, 97], max_seqlen_q : 70,
       max_seqlen_k : 80}
    - {query : [12, 2, 16], key : [30, 2, 16], value : [30, 2, 16], cu_seqlens_q : [0, 5, 12],
       cu_seqlens_k : [0, 20, 30], max_seqlen_q : 7, max_seqlen_k : 13, seqused_q : [4, 7],
       seqused_k : [13, 9], window_size : [3, 1], softcap : 2.0, softmax_scale : 0.4}
    - {query : [0, 2, 8], key : [0, 2, 8], value : [0, 2, 8], cu_seqlens_q : [0, 0],
       cu_seqlens_k : [0, 0], max_seqlen_q : 0, max_seqlen_k : 0}
    - &four_tokens {query : [4, 2, 16], key : [4, 1, 16], value : [4, 1, 16],
       cu_seqlens_q : [0, 1, 4], cu_seqlens_k : [0, 2, 4], max_seqlen_q : 3, max_seqlen_k : 3}
    - {query : [4, 2, 16], key : [4, 1, 16], value : [4, 1, 16], cu_seqlens_q : [0, 1, 4],
       cu_seqlens_k : [0, 2, 4], max_seqlen_q : 3, max_seqlen_k : 3, q_descale : [[0.5], [2.0]],
       k_descale : [[1.5], [0.25]], v_descale : [[3.0], [0.5]]}
    - {query : [4, 2, 16], key : [4, 0, 16], value : [4, 0, 16], cu_seqlens_q : [0, 1, 4],
       cu_seqlens_k : [0, 2, 4], max_seqlen_q : 3, max_seqlen_k : 3, raises : ValueError,
       match : must divide}
    - {query : [4, 2, 16], key : [4, 1, 16], value : [4, 1, 16], cu_seqlens_q : [0, 1, 4],
       cu_seqlens_k : [0, 2, 4], max_seqlen_q : 3, max_seqlen_k : 3, seqused_k : [3, 1],
       raises : ValueError, match : seqused_k}
    - {query : [4, 2, 16], key : [4, 1, 16], value : [4, 1, 16], cu_seqlens_q : [0, 1, 4],
       cu_seqlens_k : [0, 2, 4], max_seqlen_q : 2, max_seqlen_k : 3, raises : ValueError,
       match : max_seqlen_q}
    - &with_qv {query : [4, 2, 16], key : [4, 1, 16], value : [4, 1, 16], cu_seqlens_q : [0, 1, 4],
       cu_seqlens_k : [0, 2, 4], max_seqlen_q : 3, max_seqlen_k : 3, qv : [4, 2, 16],
       raises : ValueError, match : qv must be None}

- backward_op : flash_attn_varlen_func_grad
  forward : flash_attn_varlen_func
  output : *qkv_grads
  zeroed : query_grad, key_grad, value_grad
  infer_meta : {func : gradient.like_inputs}
  kernel : *attention_grad

- op : flash_attention_v3_varlen
  args : *varlen_args
  output : *varlen_outputs
  intermediate : softmax_state
  zeroed : out, lse
  hook_args : *cap
  score : *capped
  infer_meta : {func : varlen.flash_v3}
  kernel : *varlen_kernel
  backward : flash_attention_v3_varlen_grad
  doc : |
    Paddle's other name for `flash_attn_varlen_func`.
  samples : [*four_tokens, *with_qv]

- backward_op : flash_attention_v3_varlen_grad
  forward : flash_attention_v3_varlen
  output : *qkv_grads
  zeroed : query_grad, key_grad, value_grad
  infer_meta : {func : gradient.like_inputs}
  kernel : *attention_grad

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
    lower : lowering.sdpa
    param : [query, key, value, attn_mask, dropout_p, is_causal, scale]
    data_type : query
    head_size : query, value
    func : &attention
      - {device : cpu, backend : flash, run : cpu.attention.forward, max_head_size : 256}
      - {device : cpu, backend : mem_efficient, run : cpu.attention.forward}
      - {device : cuda, backend : flash, run : cuda.attention.flash_forward,
         dtypes : [float16, bfloat16], max_head_size : 256, min_capability : 80}
      - {device : cuda, backend : mem_efficient, run : cuda.attention.tiled_forward}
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
      - {device : cpu, backend : [flash, mem_efficient], run : cpu.attention.backward}
      - {device : cuda, backend : flash, run : cuda.attention.flash_backward}
      - {device : cuda, backend : mem_efficient, run : cuda.attention.tiled_backward}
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
    lower : lowering.flash
    param : [query, key, value, dropout, causal, softmax_scale]
    head_size : query, value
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
    lower : lowering.qkvpacked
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
    lower : lowering.unpadded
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
    lower : lowering.varlen_qkvpacked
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
    lower : lowering.memory_efficient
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
    lower : lowering.variable_length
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
          bool return_lse = false)
  output : Tensor(out), Tensor(lse), Tensor(softmax_state), Tensor(seed_offset)
  intermediate : softmax_state, seed_offset
  returned_when : {lse : return_lse}
  score :
    - softcap * tanh(score * (1 / softcap))
    - score - alibi_slopes[h] * abs(i - j)
  infer_meta : {func : attention.attention}
  kernel :
    lower : lowering.variant
    head_size : query, value
    func : *attention
  backward : attention_grad
  doc : |
    Attention for current models and for serving, on `[batch, length, heads, head size]`.

    Query `i` sits at position `p = i + q_offset`. A score is scaled, capped, biased, then hidden.

    - `mask`: as in `scaled_dot_product_attention`.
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
    - `return_lse`: return `(out, lse)`, with the natural log-sum-exp as `[batch, heads, length]`.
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

- backward_op : attention_grad
  forward : attention
  output : Tensor(query_grad), Tensor(key_grad), Tensor(value_grad), Tensor(mask_grad),
           Tensor(alibi_slopes_grad), Tensor(sinks_grad)
  optional : mask_grad, alibi_slopes_grad, sinks_grad
  zeroed : key_grad, value_grad
  infer_meta :
    func : gradient.unless_paged
    param : [block_table, query, key, value, mask, alibi_slopes, sinks]
  kernel : *attention_grad

- op : merge_attention
  args : (Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b)
  output : Tensor(out), Tensor(lse)
  infer_meta : {func : attention.merge}
  kernel :
    func : {device : [cpu, cuda], run : math.merge.forward}
  backward : merge_attention_grad
  doc : |
    Combine two results of `attention(..., return_lse=True)` for the same queries.

    Returns `(out, lse)` for the union of both key sets. Give `sinks` to only one of the two calls.
  samples :
    - {out_a : [2, 5, 3, 9], lse_a : {shape : [2, 3, 5], dtype : float32, hidden : 0.3},
       out_b : [2, 5, 3, 9], lse_b : {shape : [2, 3, 5], dtype : float32}}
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
    func : {device : [cpu, cuda], run : math.merge.backward}

- op : write_kv_cache
  args : (Tensor key_cache, Tensor value_cache, Tensor key, Tensor value, IntArray block_table,
          IntArray kv_lens, IntArray new_lens = None)
  output : Tensor(key_cache_out), Tensor(value_cache_out)
  inplace : (key_cache -> key_cache_out), (value_cache -> value_cache_out)
  infer_meta : {func : attention.write_cache}
  kernel :
    lower : lowering.write_cache
    func :
      - {device : cpu, run : cpu.paged.write}
      - {device : cuda, run : cuda.paged.write}
  doc : |
    Write each sequence's newest keys and values into a paged cache, in place.

    - `key_cache`, `value_cache`, `block_table`: the pools and table that `attention` reads.
    - `key`, `value`: `[batch, length, key heads, head size]`. The last row is the newest token.
    - `kv_lens`: `[batch]`, the lengths once the tokens are written, as `attention` takes them.
      Rows that would come before position 0 are left padding, and are skipped.
    - `new_lens`: `[batch]`; write only this many of the last rows.

    Returns the two caches.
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
    lower : lowering.flashmask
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

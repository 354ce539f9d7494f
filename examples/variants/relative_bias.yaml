- op : relative_bias_attention
  args : (Tensor query, Tensor key, Tensor value, Tensor bias, int reach = 128,
          bool causal = false, float scale = None)
  score : score + bias[h, min(max(j - i, -reach), reach) + reach]
  doc : |
    T5-style attention with a learned bias for each head and distance.

    `bias` is `[heads, 2 * reach + 1]`, and further keys share its end entries. For T5's
    logarithmic buckets, pass `table[:, bucket of each distance]`.
  samples :
    - {query : [2, 70, 4, 16], key : [2, 90, 2, 16], value : [2, 90, 2, 16], bias : [4, 41],
       reach : 20}
    - {query : [1, 2, 2, 16], key : [1, 40, 2, 16], value : [1, 40, 2, 16], bias : [2, 9],
       reach : 4, causal : true}
    - {query : [1, 4, 2, 8], key : [1, 4, 2, 8], value : [1, 4, 2, 8], bias : [3, 257],
       raises : ValueError, match : bias}

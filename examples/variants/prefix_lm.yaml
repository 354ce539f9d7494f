- op : prefix_lm_attention
  args : (Tensor query, Tensor key, Tensor value, IntArray prefix_length, float scale = None)
  keep : j <= i or j < prefix_length[b]
  doc : |
    Causal attention in which every query also sees its sequence's whole prefix.

    `prefix_length` is `[batch]`.
  samples :
    - {query : [2, 150, 2, 16], key : [2, 150, 2, 16], value : [2, 150, 2, 16],
       prefix_length : [70, 0]}
    - {query : [2, 4, 2, 8], key : [2, 4, 2, 8], value : [2, 4, 2, 8], prefix_length : [1, 2, 3],
       raises : ValueError, match : prefix_length}

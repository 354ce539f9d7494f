- op : top_k_block_attention
  args : (Tensor query, Tensor key, Tensor value, IntArray chosen, int block = 64,
          int rows = 1, bool causal = false, IntArray kv_lens = None)
  keep : j // block in chosen[b, h, r // rows]
  doc : |
    Each query sees only the blocks of keys that were chosen for it.

    `chosen` is `[batch, heads, queries / rows, k]`: for each run of `rows` queries, the numbers of
    its blocks, in any order and padded with -1. Blocks that no query of a tile chose are skipped,
    so `rows = 64` is the fastest for long queries.
  samples :
    - {query : [2, 130, 2, 16], key : [2, 300, 1, 16], value : [2, 300, 1, 16], rows : 64,
       chosen : {shape : [2, 2, 3, 2], high : 5}}
    - {query : [1, 70, 2, 16], key : [1, 150, 2, 16], value : [1, 150, 2, 16], block : 16,
       chosen : {shape : [1, 1, 70, 3], high : 10}, causal : true}
    - {query : [1, 4, 2, 8], key : [1, 4, 2, 8], value : [1, 4, 2, 8],
       chosen : {shape : [1, 3, 4, 2]}, raises : ValueError, match : chosen}

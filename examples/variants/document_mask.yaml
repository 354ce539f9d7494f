- op : document_attention
  args : (Tensor query, Tensor key, Tensor value, IntArray document, bool causal = false,
          float dropout_p = 0.0)
  keep : document[b, i] == document[b, j]
  doc : |
    Attention within each of the documents that are packed into a sequence.

    `document` is `[batch, length]`, and gives each token's document number.
  samples :
    - {query : [2, 200, 2, 16], key : [2, 200, 1, 16], value : [2, 200, 1, 16], causal : true,
       document : {shape : [2, 200], high : 3, sorted : 1}}
    - {query : [1, 9, 2, 8], key : [1, 9, 2, 8], value : [1, 9, 2, 8],
       document : {shape : [1, 8]}, raises : ValueError, match : document}

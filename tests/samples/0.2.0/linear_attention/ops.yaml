- op : linear_attention
  args : (Tensor query, Tensor key, Tensor value, float scale = 1.0)
  output : Tensor(out)
  infer_meta :
    func : linear_attention.shapes.infer
    param : [query, key, value]
  kernel :
    data_type : query
    func :
      - {device : cuda, backend : mem_efficient, run : linear_attention.gpu.forward,
         dtypes : [float32]}
      - {device : [cpu, cuda], backend : math, run : linear_attention.arrays.forward}
  backward : linear_attention_grad
  doc : |
    Attention with no softmax, `scale * Q (K^T V)`, on `[batch, length, head size]`.
  samples :
    - {query : [2, 37, 12], key : [2, 50, 12], value : [2, 50, 7], scale : 0.1}
    - {query : [2, 3, 4], key : [2, 0, 4], value : [2, 0, 4]}
    - {query : [2, 3, 4], key : [2, 5, 4], value : [2, 6, 4], raises : ValueError,
       match : same length}

- backward_op : linear_attention_grad
  forward : linear_attention (Tensor query, Tensor key, Tensor value, float scale) -> Tensor(out)
  args : (Tensor query, Tensor key, Tensor value, Tensor out_grad, float scale)
  output : Tensor(query_grad), Tensor(key_grad), Tensor(value_grad)
  infer_meta : {func : gradient.like_inputs}
  kernel :
    func : {device : [cpu, cuda], run : linear_attention.arrays.backward}

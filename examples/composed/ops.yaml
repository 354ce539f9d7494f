# python -m framework.codegen ops.yaml --out prefix_ops.py
- op : prefix_attention
  args : (Tensor query, Tensor prefix_key, Tensor prefix_value, Tensor key, Tensor value)
  output : Tensor(out), Tensor(lse), Tensor[](outs){2}, Tensor[](lses){2}, Tensor[](states){2}
  intermediate : outs, lses, states
  infer_meta : {func : prefix.infer}
  kernel :
    calls_ops : true
    head_size : query, value
    func :
      - {device : cpu, backend : flash, run : prefix.forward, builds : true, max_head_size : 256}
      - {device : [cpu, cuda], backend : [mem_efficient, math], run : prefix.forward, builds : true}
  backward : prefix_attention_grad
  doc : Causal attention over a prefix and then a sequence's own keys, which are never joined.
  samples :
    - {query : [2, 5, 4, 16], prefix_key : [2, 70, 2, 16], prefix_value : [2, 70, 2, 16],
       key : [2, 9, 2, 16], value : [2, 9, 2, 16]}
    - {query : [1, 3, 2, 8], prefix_key : [1, 0, 2, 8], prefix_value : [1, 0, 2, 8],
       key : [1, 3, 2, 8], value : [1, 3, 2, 8]}
    - {query : [1, 3, 2, 8], prefix_key : [1, 4, 2, 8], prefix_value : [1, 4, 2, 4],
       key : [1, 3, 2, 8], value : [1, 3, 2, 8], raises : ValueError, match : same head size}

- backward_op : prefix_attention_grad
  forward : prefix_attention
  output : Tensor(query_grad), Tensor(prefix_key_grad), Tensor(prefix_value_grad),
           Tensor(key_grad), Tensor(value_grad)
  infer_meta : {func : gradient.like_inputs}
  kernel :
    calls_ops : true
    param : [query, prefix_key, prefix_value, key, value, lse, outs, lses, states, out_grad,
             lse_grad]
    func : {device : [cpu, cuda], run : prefix.backward, builds : true}

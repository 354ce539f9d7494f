# A spec as 0.2.0 took it. Never edit this folder: later versions must read it as it is.
- op : banded
  args : (Tensor query, Tensor key, Tensor value, Tensor bias, IntArray document, int64_t reach = 3,
          *, double gain = 0.5f, Tensor gate = None, bool causal = true, Window window = None)
  score :
    - gain * score + bias[h, min(max(i - j, 0), reach)]
    - score * tanh(gate[h]) ** 2
  keep : document[b, i] == document[b, j] or j % 4 == 0
  doc : A bias by distance, within documents.
  samples :
    - {query : [1, 5, 2, 8], key : [1, 5, 2, 8], value : [1, 5, 2, 8], bias : [2, 4],
       document : {shape : [1, 5], high : 2, sorted : 1}}

- op : join
  args : (Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, str name = None)
  output : Tensor(out), Tensor(lse)
  infer_meta :
    func : attention.merge
    param : [out_a, lse_a, out_b, lse_b]
  kernel :
    func : {device : cpu, backend : math, dtypes : [float32, float64], run : math.merge.forward}
    data_type : out_a

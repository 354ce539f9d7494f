# Ops with lists of tensors, or with several outputs that have gradients.
- op : layers
  args : (Tensor x, Tensor[] weights, Tensor[] biases = None, float gain = 1.0, int[] unused = {})
  output : Tensor(out), Tensor[](hidden){weights.size()}, Tensor[](inputs){weights.size()}
  intermediate : inputs
  infer_meta : {func : tests.codegen.toy_kernels.layers_meta, param : [x, weights, biases]}
  kernel :
    param : [x, weights, biases, gain]
    func : {device : [cpu, cuda], run : tests.codegen.toy_kernels.layers}
  backward : layers_grad
  samples :
    - {x : [3, 4], weights : [[4, 5], [5, 2]], biases : [[5], [2]], gain : 0.5}
    - {x : [3, 4], weights : [[4, 2], [2, 3], [3, 4]], biases : [[2], null, [4]], unused : [1]}
    - {x : [2, 4], weights : [[4, 3]]}
    - {x : [2, 4], weights : []}
    - {x : [2, 4], weights : [[4, 3]], biases : [], raises : ValueError, match : one bias}
    - {x : [2, 4], weights : [null], raises : TypeError, match : "weights[0] must be"}
- backward_op : layers_grad
  forward : layers (Tensor x, Tensor[] weights, Tensor[] biases, float gain, int[] unused)
            -> Tensor(out), Tensor[](hidden), Tensor[](inputs)
  args : (Tensor[] weights, float gain, Tensor[] hidden, Tensor[] inputs, Tensor out_grad,
          Tensor[] hidden_grad)
  output : Tensor(x_grad), Tensor[](weights_grad){weights.size()}, Tensor[](biases_grad)
  optional : weights_grad, biases_grad
  infer_meta : {func : gradient.like_inputs}
  kernel :
    func : {device : [cpu, cuda], run : tests.codegen.toy_kernels.layers_grad}

- op : running_sums
  args : (Tensor[] xs, int extra = 0)
  output : Tensor[](sums){xs.size() + extra}
  infer_meta : {func : tests.codegen.toy_kernels.running_sums_meta}
  kernel :
    lower : tests.codegen.toy_kernels.rows
    param : [xs]
    func : {device : [cpu, cuda], run : tests.codegen.toy_kernels.running_sums}
  backward : running_sums_grad
  samples :
    - {xs : [[2, 3], [2, 3], [2, 3]], extra : 1}
    - {xs : [[2, 3]]}
    - {xs : [[2, 3]], extra : -1}
    - {xs : [], raises : ValueError, match : at least one tensor}
    - {xs : [[2]], extra : -2, raises : ValueError, match : xs + extra is -1}
- backward_op : running_sums_grad
  forward : running_sums
  output : Tensor[](xs_grad)
  zeroed : xs_grad
  infer_meta : {func : gradient.like_inputs}
  kernel :
    func : {device : [cpu, cuda], run : tests.codegen.toy_kernels.running_sums_grad}

- op : remember
  args : (Tensor x, Tensor[] caches = None)
  output : Tensor(out), Tensor[](caches_out), Tensor[](before){caches.size()}
  inplace : (caches -> caches_out)
  returned_when : {caches_out : caches}
  infer_meta : {func : tests.codegen.toy_kernels.remember_meta}
  kernel :
    func : {device : [cpu, cuda], run : tests.codegen.toy_kernels.remember}
  samples :
    - {x : [2, 3], caches : [[2, 3], [2, 3]]}
    - {x : [2, 3]}

- op : moments
  args : (Tensor x, bool with_cubes = false)
  output : Tensor(largest), Tensor(total), Tensor(cubes), Tensor(signs), Tensor(squares)
  returned_when : {cubes : with_cubes}
  infer_meta : {func : tests.codegen.toy_kernels.moments_meta, param : [x]}
  kernel :
    param : [x]
    func : {device : [cpu, cuda], run : tests.codegen.toy_kernels.moments}
  backward : moments_grad
  samples :
    - {x : [3, 5], with_cubes : true}
    - {x : [3, 5]}
- backward_op : moments_grad
  forward : moments
  args : (Tensor x, Tensor total_grad, Tensor cubes_grad, Tensor squares_grad)
  output : Tensor(x_grad)
  optional : cubes_grad
  infer_meta : {func : gradient.like_inputs}
  kernel :
    func : {device : [cpu, cuda], run : tests.codegen.toy_kernels.moments_grad}

- op : halves
  args : (Tensor x)
  output : Tensor(left), Tensor(right)
  infer_meta : {func : tests.codegen.toy_kernels.halves_meta}
  kernel :
    lower : tests.codegen.toy_kernels.pairs
    func : {device : [cpu, cuda], run : tests.codegen.toy_kernels.halves}
  backward : halves_grad
  samples : [{x : [4, 3]}]
- backward_op : halves_grad
  forward : halves
  args : (Tensor left_grad, Tensor right_grad)
  output : Tensor(x_grad)
  infer_meta : {func : gradient.like_inputs}
  kernel :
    func : {device : [cpu, cuda], run : tests.codegen.toy_kernels.halves_grad}

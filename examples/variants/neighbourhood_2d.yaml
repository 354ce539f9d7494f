- op : neighbourhood_attention
  args : (Tensor query, Tensor key, Tensor value, int height, int width, int radius = 3)
  let :
    # The window keeps its size at the image's edges, so its centre stops short of them.
    centre_y : min(max(i // width, radius), height - 1 - radius)
    centre_x : min(max(i % width, radius), width - 1 - radius)
  keep : abs(j // width - centre_y) <= radius and abs(j % width - centre_x) <= radius
  doc : |
    Each pixel attends to a square of `2 * radius + 1` pixels a side around it.

    The tokens are an image's `height * width` pixels, row after row.
  samples :
    - {query : [2, 180, 2, 16], key : [2, 180, 2, 16], value : [2, 180, 2, 16], height : 12,
       width : 15, radius : 2}
